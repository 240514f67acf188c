"""TensorRT-LLM's classes for speculation that llmctl lacks. Scripts import them all, and then use one."""

from typing import Any

from llmctl.api.compat.sections import NO_TRAINED_HEADS
from llmctl.recipes.errors import InputError


class _Refused:
    def __init__(self, **keys: Any) -> None:
        raise InputError(f"{type(self).__name__} can't be used: {NO_TRAINED_HEADS}")


class EagleDecodingConfig(_Refused):
    pass


class Eagle3DecodingConfig(_Refused):
    pass


class MedusaDecodingConfig(_Refused):
    pass
