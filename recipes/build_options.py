"""A recipe's `build` section."""

from typing import Literal

from pydantic import PositiveInt

from llmctl.recipes.section import Section


class BuildConfig(Section):
    """The limits that an engine is built for."""

    max_batch_size: PositiveInt = 256
    """The most sequences in flight."""
    max_num_tokens: PositiveInt = 8192
    """The most tokens in one step."""
    max_seq_len: PositiveInt | None = None
    """The longest sequence, prompt and output together. Default: the model's context length."""
    max_beam_width: Literal[1] = 1
    """Beam search is not supported yet."""
    tokens_per_block: Literal[16, 32, 64, 128, 256] = 64
    """The size of a cache block."""
    tensor_parallel_size: Literal[1] = 1
    """Tensor parallelism is not supported yet."""
