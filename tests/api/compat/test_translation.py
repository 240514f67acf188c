import functools
import logging
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl import CalibConfig, InputError, QuantAlgo, QuantConfig, TorchCompileConfig, load_recipe
from llmctl.api.compat.keys import KEYWORDS
from llmctl.api.compat.loading import load
from llmctl.api.compat.rules import SAME, Table

THROUGHPUT = """\
max_batch_size: 1024
max_num_tokens: 2048
tensor_parallel_size: 2
pipeline_parallel_size: 1
trust_remote_code: true
enable_attention_dp: false
backend: pytorch
kv_cache_free_gpu_memory_fraction: 0.8
cuda_graph_config:
  enable_padding: true
  batch_sizes: [1, 16, 1024]
  max_batch_size: 1024
kv_cache_config:
  dtype: fp8
  tokens_per_block: 32
moe_config:
  backend: CUTLASS
stream_interval: 20
"""


@pytest.fixture
def with_file(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "options.yml").write_bytes(text.encode(encoding))
        return load_recipe("fp8", extra_options=tmp_path / "options.yml", **options)

    return read


def recipe_of(source=None, **options):
    return load(source, None, {"model": "a/b", **options}).recipe


def value_at(recipe, key):
    return functools.reduce(getattr, key.split("."), recipe)


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16")])
def test_an_options_file_takes_effect_with_one_note(with_file, caplog, newline, encoding):
    recipe = with_file(THROUGHPUT.replace("\n", newline), encoding)
    build, runtime, cache = recipe.build, recipe.runtime, recipe.runtime.kv_cache_config
    assert (build.max_batch_size, build.tensor_parallel_size, build.tokens_per_block) == (1024, 2, 32)
    assert (build.max_num_tokens, runtime.max_num_tokens) == (8192, 2048)
    assert (recipe.trust_remote_code, recipe.backend) == (True, "torch")
    assert (cache.dtype, cache.free_gpu_memory_fraction) == ("fp8", 0.8)
    assert runtime.graph_batch_sizes(1024) == [1, 16, 1024]
    (note,) = caplog.records
    assert note.levelno == logging.WARNING
    for key in ("pipeline_parallel_size", "enable_attention_dp", "moe_config.backend", "stream_interval"):
        assert note.message.count(key) == 1


def test_a_file_does_not_raise_a_limit_that_was_set_over_it(with_file):
    assert with_file("max_batch_size: 1024", overrides=["build.max_batch_size=8"]).build.max_batch_size == 8


def test_what_llmctl_lacks_is_refused_by_line_and_with_the_reason(with_file):
    text = (
        "pipeline_parallel_size: 2\nenable_attention_dp: true\ncache_transceiver_config: {backend: UCX}\n"
        "speculative_config:\n  decoding_type: Eagle\n  eagle3_one_model: true\n"
        "kv_cache_config:\n  dtype: nvfp4\nbrand_new_config: {a: 1}\nprint_iter_logs: true\nmax_num_seqs: 0\n"
    )
    with pytest.raises(InputError) as caught:
        with_file(text)
    expected = {
        1: "no pipeline parallelism",
        2: "no data-parallel attention",
        3: "no disaggregated serving",
        5: "separately trained heads",
        8: "kept in FP8",
        9: "nothing of that name",
        10: "did you mean 'print_iter_log'",
        11: "greater than 0",
    }
    for line, (number, why) in zip(str(caught.value).splitlines(), expected.items(), strict=True):
        assert f"options.yml:{number}: " in line
        assert why in line


@pytest.mark.parametrize(
    ("options", "key", "value"),
    [
        ({"max_model_len": 99}, "build.max_seq_len", 99),
        ({"max_num_seqs": 7}, "build.max_batch_size", 7),
        ({"max_num_batched_tokens": 77}, "build.max_num_tokens", 77),
        ({"max_num_seqs": 7, "build_config": {}}, "runtime.max_batch_size", 7),
        ({"max_batch_size": 999, "build_config": {"max_beam_width": 2}}, "build.max_batch_size", 999),
        ({"max_batch_size": None, "build_config": None}, "build.max_batch_size", 256),
        ({"tokens_per_block": 16, "build": {"tokens_per_block": 32}}, "build.tokens_per_block", 16),
        ({"max_model_len": 99, "max_seq_len": None}, "build.max_seq_len", 99),
        ({"max_seq_len": None, "max_model_len": 99}, "build.max_seq_len", 99),
        ({"enforce_eager": "True", "pipeline_parallel_size": "1"}, "runtime.use_cuda_graph", False),
        ({"tokenizer": "A/B", "model": "A/B"}, "model", "A/B"),
        ({"enforce_eager": True}, "runtime.use_cuda_graph", False),
        ({"cuda_graph_config": None}, "runtime.use_cuda_graph", False),
        ({"enable_prefix_caching": False}, "runtime.kv_cache_config.enable_block_reuse", False),
        ({"kv_cache_dtype": "fp8_e4m3"}, "runtime.kv_cache_config.dtype", "fp8"),
        ({"max_lora_rank": 16}, "runtime.peft_cache_config.max_adapter_size", 16),
        ({"lora_config": {"max_loras": 3}}, "build.enable_lora", True),
        ({"dtype": "half"}, "dtype", "float16"),
        ({"dtype": torch.bfloat16}, "dtype", "bfloat16"),
        ({"load_format": "dummy"}, "weights", "random"),
        ({"torch_compile_config": TorchCompileConfig()}, "runtime.torch_compile", True),
        ({"torch_compile_config": None}, "runtime.torch_compile", False),
        (
            {"pytorch_backend_config": {"enable_overlap_scheduler": False}},
            "runtime.disable_overlap_scheduler",
            True,
        ),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 5}},
            "runtime.speculative_config.max_draft_len",
            5,
        ),
        ({"quant_config": QuantConfig()}, "quantization", None),
        ({"quant_config": QuantConfig(kv_cache_quant_algo="FP8")}, "quantization.algo", "none"),
        ({"quant_config": QuantConfig(QuantAlgo.FP8_BLOCK_SCALES)}, "quantization.granularity", "block"),
        ({"quant_config": QuantConfig(QuantAlgo.W4A16_AWQ, group_size=64)}, "quantization.group_size", 64),
        ({"quant_config": QuantConfig("FP8", exclude_modules=["a"])}, "quantization.exclude_modules", ["a"]),
        ({"quant_config": QuantConfig("FP8")}, "quantization.calibration.fallback", "self"),
    ],
)
def test_a_keyword_reaches_its_key(options, key, value):
    assert value_at(recipe_of(**options), key) == value


def test_calibration_counts_only_where_something_is_quantized():
    calib = CalibConfig(
        calib_dataset="owner/set", calib_batches=4, calib_batch_size=2, calib_max_seq_length=9
    )
    expected = {"dataset": "owner/set", "samples": 8, "max_seq_len": 9, "fallback": None}
    assert (
        recipe_of(quant_config=QuantConfig("FP8"), calib_config=calib).quantization.calibration.to_dict()
        == expected
    )
    assert recipe_of("fp8", calib_config=calib).quantization.calibration.samples == 8
    loaded = load("fp8", None, {"quant_config": QuantConfig(), "calib_config": calib})
    assert (loaded.recipe.quantization, list(loaded.notes)) == (None, ["calib_config"])


def test_none_as_a_value_removes_a_recipes_quantization():
    assert load_recipe("fp8", values={"quantization": "none"}).quantization is None


def test_two_spellings_must_agree():
    assert recipe_of(max_model_len=9, max_seq_len=9).build.max_seq_len == 9
    with pytest.raises(InputError, match="max_model_len and max_seq_len disagree"):
        recipe_of(max_model_len=9, max_seq_len=10)


def paths(table, at=()):
    for name, rule in table.rules.items():
        if isinstance(rule, Table):
            yield from paths(rule, (*at, name))
        yield (*at, name), rule


VALUES = st.sampled_from([None, True, False, 0, 1, 2, -1, 0.5, "", "x", "auto", "fp8", [], [1], {}, {"a": 1}])


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from([path for path, _ in paths(KEYWORDS)]), VALUES), max_size=3))
def test_any_options_give_a_recipe_or_an_input_error(chosen):
    options = {}
    for path, value in chosen:
        options |= functools.reduce(lambda inner, name: {name: inner}, reversed(path), value)
    try:
        recipe = recipe_of(**options)
    except InputError:
        return
    assert type(recipe).from_dict(recipe.to_dict()) == recipe


def test_no_key_is_accepted_in_silence():
    plain = recipe_of()
    for path, rule in paths(KEYWORDS):
        if isinstance(rule, Table) or rule is SAME:
            continue
        options = functools.reduce(lambda inner, name: {name: inner}, reversed(path), 2)
        try:
            loaded = load(None, None, {"model": "a/b", **options})
        except InputError:
            continue
        assert loaded.notes or loaded.recipe != plain, path


def test_the_guide_names_every_keyword_that_takes_effect():
    guide = (Path(__file__).parents[3] / "docs/migration.md").read_text(encoding="utf-8")
    for name in KEYWORDS.rules:
        try:
            changes = load(None, None, {"model": "a/b", name: 16}).recipe != recipe_of()
        except InputError:
            continue
        assert not changes or f"`{name}" in guide, name
