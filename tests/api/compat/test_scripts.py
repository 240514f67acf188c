"""Whole scripts, as the users of TensorRT-LLM and vLLM write them."""

import pytest
import torch

from llmctl import (
    LLM,
    BuildConfig,
    CalibConfig,
    InputError,
    KvCacheConfig,
    LookaheadDecodingConfig,
    LoRARequest,
    PyTorchConfig,
    QuantAlgo,
    QuantConfig,
    Recipe,
    SamplingParams,
    TrtLlmArgs,
)
from tests.format_cases import TWIN, tiny_awq, tiny_gptq
from tests.lora_cases import peft_model, save_adapter
from tests.tiny_models import byte_tokenizer, reference_greedy

TEXT = "The quick brown fox jumps over the lazy dog, and runs on."
FEW = CalibConfig(calib_dataset="self", calib_batches=4, calib_max_seq_length=32)
SHORT = SamplingParams(max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def fp8_model(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(folder / "home"))
        with LLM(tiny_llama, backend="pytorch", quant_config=QuantConfig("FP8"), calib_config=FEW) as llm:
            return llm.save(folder / "engine") / "checkpoint"


def cases():
    """Ranks and the compiler each take seconds to start, so most of their cases are heavy."""
    for precision in ("bfloat16", "fp8", "fp8 with its cache"):
        for ranks in (1, 2):
            for compiled in (False, True):
                light = not compiled and (ranks == 1 or "cache" in precision)
                yield pytest.param(precision, ranks, compiled, marks=() if light else pytest.mark.heavy)


@pytest.mark.parametrize(("precision", "ranks", "compiled"), list(cases()))
def test_precision_by_ranks_by_compiler(tiny_llama, fp8_model, reference, precision, ranks, compiled):
    quant_config = QuantConfig(QuantAlgo.FP8) if "fp8" in precision else QuantConfig()
    pytorch_config = PyTorchConfig(
        torch_compile_enabled=compiled,
        cuda_graph_padding_enabled=compiled,
        cuda_graph_batch_sizes=[4],
        attn_backend="FLASHINFER",
        disable_overlap_scheduler=compiled,
        enable_trtllm_decoder=True,
    )
    if "cache" in precision:
        quant_config.kv_cache_quant_algo, pytorch_config.kv_cache_dtype = QuantAlgo.FP8, "fp8"
    with LLM(
        fp8_model if "fp8" in precision else tiny_llama,
        dtype="auto" if "fp8" in precision else precision,
        tensor_parallel_size=ranks,
        pipeline_parallel_size=1,
        quant_config=quant_config,
        pytorch_backend_config=pytorch_config,
    ) as llm:
        assert llm.args.quant_config == quant_config
        assert (llm.args.tensor_parallel_size, llm.args.torch_compile) == (ranks, compiled)
        output = llm.generate(TEXT, SamplingParams(max_tokens=1, prompt_logprobs=True))
    ids = output.prompt_token_ids
    expected = reference(torch.tensor([ids[:-1]])).logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]]
    error = (torch.tensor(output.prompt_logprobs) - expected).abs().mean()
    assert 1e-3 < error < (0.25 if "fp8" in precision else 0.05)  # It rounds, but it is the same model.


def test_an_engine_is_saved_and_loaded_with_lower_limits(tiny_llama, greedy, tmp_path):
    build_config = BuildConfig(max_batch_size=8, max_num_tokens=256)
    build_config.max_beam_width, build_config.strongly_typed = 2, True
    speculation = LookaheadDecodingConfig(max_window_size=2)
    options = {
        "kv_cache_config": KvCacheConfig(free_gpu_memory_fraction=0.4),
        "speculative_config": speculation,
    }
    with LLM(
        model=tiny_llama, backend="pytorch", build_config=build_config, fast_build=True, **options
    ) as llm:
        assert (llm.args.max_batch_size, llm.args.max_seq_len, llm.max_beam_width) == (8, 2048, 2)
        assert (llm.args.speculative_config, llm.args.kv_cache_config) == (
            speculation,
            options["kv_cache_config"],
        )
        assert llm.args == Recipe.from_dict(llm.args.to_dict())
        llm.save(str(tmp_path / "engine"))

    args = TrtLlmArgs(model=tmp_path / "engine", max_batch_size=4, max_num_tokens=16)
    with LLM(**args.to_dict()) as llm:
        for each in (args, llm.args):
            assert (each.build_config.max_batch_size, each.build_config.max_num_tokens) == (8, 256)
            assert each.get_runtime_sizes() == (2, 16, 2048, 4)
        assert llm.generate(TEXT, SHORT).outputs[0].token_ids == greedy(TEXT)
    for start in (LLM, TrtLlmArgs):
        with pytest.raises(ValueError, match=r"is 9, but .* 8"):
            start(model=tmp_path / "engine", max_num_seqs=9)
    with pytest.raises(InputError, match="is fp8, but it is not quantized"):
        LLM(tmp_path / "engine", quant_config=QuantConfig(QuantAlgo.FP8))


@pytest.mark.parametrize(("name", "make", "other"), [("AWQ", tiny_awq, "gptq"), ("GPTQ", tiny_gptq, "awq")])
def test_an_int4_checkpoint_takes_adapters(tmp_path, name, make, other):
    make(folder := tmp_path / "model")
    saved = [
        save_adapter(folder / TWIN, tmp_path / f"lora{n}", n, r=4, target_modules="all-linear")
        for n in (1, 2)
    ]
    requests = [None, *(LoRARequest(str(n), n, str(each.lora_path)) for n, each in enumerate(saved, 1))]
    with LLM(
        model=str(folder),
        quantization=name,
        enable_lora=True,
        max_loras=4,
        max_lora_rank=8,
        max_num_seqs=16,
        max_model_len=400,
        gpu_memory_utilization=0.2,
        enforce_eager=True,
        trust_remote_code=True,
    ) as llm:
        assert llm.args.quant_config.quant_algo == f"W4A16_{name}"
        outputs = llm.generate([TEXT] * 3, SHORT, lora_request=requests)
    tokens = [output.outputs[0].token_ids for output in outputs]
    prompt = outputs[0].prompt_token_ids
    assert tokens == [reference_greedy(peft_model(folder / TWIN, each), prompt, 8) for each in requests]
    assert len(set(map(tuple, tokens))) == 3
    with pytest.raises(InputError, match=f"is int4_{other}, but it is int4_{name.lower()}"):
        LLM(folder, quantization=other)


def test_the_tokenizer_may_be_another_or_none(llm, tiny_llama, greedy, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    for tokenizer in (llm.tokenizer, llm.get_tokenizer()):
        assert tokenizer.apply_chat_template(chat, tokenize=False) == "<|user|>Hi<|end|>"
    other = byte_tokenizer()
    other.add_tokens(["Hi"])
    other.save_pretrained(tmp_path)
    for given in (other, str(tmp_path)):
        with LLM(tiny_llama, given) as own:
            assert own.generate("Hi", SHORT).prompt_token_ids == [len(other) - 1]
    with LLM(tiny_llama, skip_tokenizer_init=True) as bare:
        output = bare.generate(llm.tokenizer.encode("Hi"), SHORT).outputs[0]
    assert (output.text, output.token_ids) == ("", greedy("Hi"))
