"""The weights of the GEMMs that run between plans."""

from collections.abc import Collection
from typing import Any, cast

from llmctl.runtime.models.decoder import Model, decode
from llmctl.runtime.models.ops import Ops
from llmctl.runtime.weights.linear import Linear


def gemm_weights(model: Model, names: Collection[str]) -> dict[str, Linear]:
    """Walks the decoder without computing, so that they are just what the blocks hand to their operations."""
    found: dict[str, Linear] = {}

    class Collector:
        def __getattr__(self, operation: str) -> Any:
            def collect(*arguments: Any) -> tuple[None, None]:
                found.update({it.name: it for it in arguments if isinstance(it, Linear) and it.name in names})
                return None, None

            return collect

    decode(cast(Ops[Any], Collector()), model)
    return found
