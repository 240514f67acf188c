import pytest


@pytest.fixture(params=["shipped", pytest.param("candidates", marks=pytest.mark.heavy)])
def attention_settings(request, monkeypatch):
    from llmctl.runtime.kernels.tuning import attention

    if request.param == "candidates":
        monkeypatch.setattr(attention, "HOPPER_DECODE", attention.DECODE_CANDIDATE)
        monkeypatch.setattr(attention, "HOPPER_PREFILL", attention.PREFILL_CANDIDATES)
