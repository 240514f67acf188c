"""A multi-token prediction head, as the back end of a model with one layer.

It joins a token's embedding with the hidden state from which that token was drawn, and predicts the next.
The embedding and the output matrix are the model's own.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from llmctl.runtime.artifact.program import TOKEN_IDS
from llmctl.runtime.backends.sharded import embedding_rows
from llmctl.runtime.backends.torch_backend import HIDDEN, TorchBackend
from llmctl.runtime.checkpoint.inventory import FINAL_NORM
from llmctl.runtime.models.decoder import Model, embed
from llmctl.runtime.models.ops import as_input
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.models.weights import WeightReader


class MtpBackend(TorchBackend):
    def __init__(self, setup: Setup, main: TorchBackend) -> None:
        self._shared = main.model
        super().__init__(setup)
        self.weight_bytes -= self.model.embedding.nbytes
        shape, shard = (setup.limits.max_num_tokens, self.model.embedding.shape[1]), setup.checkpoint.shard
        self.hidden = torch.zeros(shape, dtype=setup.dtype, device=setup.device)
        """What each row of a step starts from. A step leaves its own hidden states here, for the next."""
        self._rows = embedding_rows(shard, setup.device) if shard else None

    def _read(self, reader: WeightReader) -> Model:
        self._norms = [reader.norm(f"mtp.pre_fc_norm_{part}") for part in ("embedding", "hidden")]
        self._join = reader.linear("mtp.fc", 2)
        return replace(
            self._shared, num_layers=1, layers=[reader.layer(0)], final_norm=reader.norm(FINAL_NORM)
        )

    def forward(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        with self._reading({**state, HIDDEN: self.hidden}):
            return self._with_hidden(self._ops, self._joined(self.hidden[: len(state[TOKEN_IDS])]))

    def store(self, state: Mapping[str, torch.Tensor], hidden: torch.Tensor) -> None:
        """Only write these rows' keys and values. Their token ids are those of the whole vocabulary."""
        (layer,), ids = self.model.layers, state[TOKEN_IDS]
        nobody = {"decodes.0": state["positions"][:0], "spans.0": state["positions"][:0].view(0, 4)}
        with self._reading({**state, **nobody, TOKEN_IDS: ids if self._rows is None else self._rows[ids]}):
            x, _ = self._ops.add_norm(None, self._joined(hidden), layer.mixer_norm, layer.mixer.input_scale)
            layer.mixer.forward(self._ops, x)

    def _joined(self, hidden: torch.Tensor) -> torch.Tensor:
        ops, parts = self._ops, zip((embed(self._ops, self.model), hidden), self._norms, strict=True)
        both = torch.cat([ops.add_norm(None, part, norm, None)[0] for part, norm in parts], dim=1)
        return ops.linear(as_input(ops, both, self._join), self._join)
