"""A description that is kept from step to step must give the tokens of `transformers`."""

import pytest

from llmctl.runtime.executor.description import Description
from tests.runtime.helpers import NGRAM, generate, random_prompts, start, tokens_of
from tests.tiny_models import reference_greedy, reference_model, save_tiny_model


@pytest.mark.parametrize("runtime", [{}, NGRAM])
@pytest.mark.parametrize("spare_tokens", [5, 128])
def test_steady_decodes_share_a_description_while_it_has_room(runtime, spare_tokens, tmp_path, monkeypatch):
    """The third prompt takes over a slot, and with it an outline that was described at other positions."""
    made, describe = [], Description.__init__
    monkeypatch.setattr("llmctl.runtime.executor.description.SPARE_TOKENS", spare_tokens)
    monkeypatch.setattr(Description, "__init__", lambda *args: made.append(describe(*args)))
    folder, prompts = save_tiny_model(tmp_path), random_prompts([3, 60, 200, 9])
    executor = start(folder, dtype="float32", build={"max_batch_size": 2}, runtime=runtime)
    model = reference_model(folder)
    expected = [reference_greedy(model, prompt, 80) for prompt in prompts]
    assert tokens_of(generate(executor, prompts, max_tokens=80)) == expected
    assert len(made) < executor.stats.steps / (3 if spare_tokens == 128 else 1.5)
