"""What a config with `quant_method: mxfp4` declares, as OpenAI and `transformers` write it for gpt-oss."""

from dataclasses import dataclass
from typing import Any

from llmctl.runtime.checkpoint.formats.base import Storage


@dataclass(frozen=True)
class Mxfp4Storage(Storage):
    def of(self, module: str) -> Storage | None:
        """The format has only experts."""
        return super().of(module) if "experts" in module.split(".") else None


def declare(config: dict[str, Any]) -> Storage:
    return Mxfp4Storage("mxfp4", "mxfp4", group_size=32)
