"""From a model to a checkpoint. Importing this imports neither torch nor ModelOpt."""

from llmctl.quant.checkpoints import checkpoint_key, quantize, used_as_it_is

__all__ = ["checkpoint_key", "quantize", "used_as_it_is"]
