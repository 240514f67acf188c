"""TensorRT-LLM's classes for speculation that llmctl lacks. Scripts import them all, and then use one."""

from typing import Any, ClassVar

from llmctl.api.compat.sections import LACKING_SPECULATION
from llmctl.recipes.errors import InputError


class _Refused:
    DECODING_TYPE: ClassVar[str]

    def __init__(self, **keys: Any) -> None:
        raise InputError(f"{type(self).__name__} can't be used: {LACKING_SPECULATION[self.DECODING_TYPE]}")


class EagleDecodingConfig(_Refused):
    DECODING_TYPE = "eagle"


class Eagle3DecodingConfig(_Refused):
    DECODING_TYPE = "eagle3"


class MedusaDecodingConfig(_Refused):
    DECODING_TYPE = "medusa"
