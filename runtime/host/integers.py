"""Integer arithmetic that sizes and layouts share."""

from typing import Any


def cdiv(dividend: Any, divisor: int) -> Any:
    """Division that rounds up, of an integer or an array of them."""
    return -(-dividend // divisor)
