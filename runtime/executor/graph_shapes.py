"""The shapes of the steps that are captured as CUDA graphs."""

from llmctl.runtime.checkpoint.cache_specs import RecurrentState
from llmctl.runtime.executor.batch import Shape
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.lookahead import Lookahead

PROMPT_TOKENS = (16, 64, 128, 256, 384, 512, 768, 1024, 1536)
"""Steps with prompt tokens are graphs too, while launching their kernels takes longer than running them."""
PROMPT_SEQUENCES = 128
DRAFT_ROWS = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


def graph_shapes(setup: Setup, span: int, backend: str, *, verifies: bool) -> list[Shape]:
    """`span` is the most rows that attention takes at once. `verifies` is for the drafts of the device."""
    limits, options = setup.limits, setup.options
    sizes = options.graph_batch_sizes(limits.max_batch_size, backend)
    shapes = [Shape(size, size, size) for size in sizes]
    if sizes and options.cuda_graph_padding_enabled:
        for tokens in {min(size, limits.max_num_tokens) for size in PROMPT_TOKENS}:
            count = min(tokens, sizes[-1], PROMPT_SEQUENCES)
            shapes.append(Shape(tokens, count, 0, tokens // span + count))
    if lookahead := Lookahead.of(options.speculative_config):
        rows, draws = lookahead.max_rows, 1 + lookahead.max_drafted
        fitting = (size for size in sizes if size * rows <= limits.max_scored_rows)
        shapes += [
            Shape(size * rows, size * draws, 0, size * cdiv(rows, span), trees=True) for size in fitting
        ]
    if sizes and verifies and options.speculative_config:
        replays = any(isinstance(spec, RecurrentState) for spec in setup.checkpoint.config.cache_specs)
        most = sizes[-1] * (1 + options.speculative_config.max_draft_len * (1 + replays))
        for rows in {min(size, most, limits.max_scored_rows) for size in DRAFT_ROWS}:
            if replays:
                shapes.append(Shape(rows, rows, 0, rows // span + min(rows, sizes[-1])))
            elif rows > sizes[-1]:  # A draft's rows are decodes.
                shapes.append(Shape(rows, rows, rows))
    return list(dict.fromkeys(shapes))
