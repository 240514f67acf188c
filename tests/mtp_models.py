"""Qwen3.5's multi-token prediction head, put together from the modules of `transformers`."""

import copy

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from tests.hybrid_models import tiny_hybrid
from tests.tiny_models import reference_model


class Head(torch.nn.Module):
    """Its tensors have the published names. As in vLLM and SGLang, the embedding comes first in `fc`."""

    def __init__(self, model):
        super().__init__()
        config = copy.deepcopy(model.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        body, width = AutoModel.from_config(config).eval(), config.hidden_size
        self.layers, self.norm, self.fc = (
            body.layers,
            body.norm,
            torch.nn.Linear(2 * width, width, bias=False),
        )
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (type(body.norm)(width) for _ in range(2))
        self.unsaved = [model, body]
        for name, weight in self.named_parameters():
            if "norm" in name or "gate.weight" in name:
                weight.data.normal_(std=0.3)

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """Of the draft that follows these tokens and the drafts before it."""
        model, body = self.unsaved
        hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(drafts) + 1):
            embedded = model.model.embed_tokens(torch.tensor([[*tokens[1:], *drafts[:count]]]))
            both = torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], dim=2)
            own = body(inputs_embeds=self.fc(both), use_cache=False).last_hidden_state[:, -1:]
            hidden = torch.cat([hidden, own], dim=1)
        return model.lm_head(own)[0, 0]


def tiny_with_mtp(folder, **options):
    """Returns the head, which is saved with the model."""
    file = tiny_hybrid(folder, **options) / "model.safetensors"
    torch.manual_seed(1)
    head = Head(reference_model(folder))
    tensors = load_file(file) | {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})
    return head
