import copy
import pickle

import pytest
from pydantic import ValidationError

import llmctl
from llmctl import (
    BuildConfig,
    CapacitySchedulerPolicy,
    ContextChunkingPolicy,
    CudaGraphConfig,
    KvCacheConfig,
    LlmArgs,
    LoraConfig,
    NGramDecodingConfig,
    PyTorchConfig,
    QuantAlgo,
    QuantConfig,
    SchedulerConfig,
    TorchLlmArgs,
    TrtLlmArgs,
    update_llm_args_with_extra_dict,
)

NOWHERE = "/no/such/model"
CLASSES = "BuildConfig KvCacheConfig QuantConfig CalibConfig PyTorchConfig CudaGraphConfig LoraConfig"
MORE_CLASSES = "MoeConfig TorchCompileConfig PluginConfig ExtendedRuntimePerfKnobConfig TorchLlmArgs"
each_kind = pytest.mark.parametrize("kind", [LlmArgs, TorchLlmArgs, TrtLlmArgs])


@pytest.mark.parametrize("name", [*CLASSES.split(), *MORE_CLASSES.split()])
def test_an_unknown_key_is_refused_at_construction_and_on_assignment(name):
    kind, needed = getattr(llmctl, name), {"model": NOWHERE} if name.endswith("Args") else {}
    with pytest.raises(ValidationError, match="no_such_key"):
        kind(**needed, no_such_key=1)
    config = kind(**needed)
    with pytest.raises(ValidationError, match="no_such_key"):
        config.no_such_key = 1
    assert not hasattr(config, "no_such_key")


@each_kind
def test_arguments_are_checked_without_a_model(kind):
    args = kind(model=NOWHERE, max_batch_size=8, print_iter_log=True)
    assert (args.model, args.max_batch_size, args.max_seq_len, args.max_beam_width) == (NOWHERE, 8, None, 1)
    assert (args.build_config, args.pipeline_parallel_size, args.print_iter_log) == (None, 1, True)
    for key, value, why in [
        ("max_batch_size", 0, "greater than 0"),
        ("dtype", "int8", "float16"),
        ("pipeline_parallel_size", 2, "no pipeline parallelism"),
        ("speculative_config", {"decoding_type": "Eagle", "max_draft_len": 1}, "trained heads"),
        ("quant_config", QuantConfig(QuantAlgo.W8A16), "llmctl makes FP8"),
        ("pytorch_backend_config", {"max_seq_len": 1}, "max_seq_len"),
    ]:
        with pytest.raises(ValidationError, match=why):
            kind(model=NOWHERE, **{key: value})
        with pytest.raises(ValidationError, match=why):
            setattr(args, key, value)
    assert args == kind(model=NOWHERE, max_batch_size=8, print_iter_log=True)


@each_kind
def test_arguments_survive_a_dict_and_an_options_file(kind):
    args = kind(
        model=NOWHERE,
        build_config=BuildConfig(max_batch_size=12, max_beam_width=2, max_input_len=50),
        quant_config=QuantConfig(QuantAlgo.FP8),
        lora_config=LoraConfig(lora_target_modules=["attn_q"], max_lora_rank=8),
        cuda_graph_max_batch_size=12,
        enforce_eager=False,
    )
    assert (args.max_batch_size, args.max_beam_width) == (12, 2)
    assert kind(**args.to_dict()) == kind.from_kwargs(**args.to_dict()) == args
    assert kind(**args.to_dict()).to_dict() == args.to_dict()
    assert pickle.loads(pickle.dumps(args)) == copy.deepcopy(args) == args
    extra = {
        "speculative_config": {
            "decoding_type": "Lookahead",
            "max_window_size": 5,
            "verification_set_size": 2,
        },
        "kv_cache_config": {"max_tokens": 512, "tokens_per_block": 32},
        "cuda_graph_max_batch_size": 4,
    }
    updated = kind(**update_llm_args_with_extra_dict(args.to_dict(), extra))
    assert updated.speculative_config == llmctl.LookaheadDecodingConfig(
        max_window_size=5, verification_set_size=2
    )
    assert (updated.kv_cache_config.max_tokens, updated.kv_cache_config.tokens_per_block) == (512, 32)
    assert (updated.cuda_graph_batch_sizes, updated.build_config) == ([1, 2, 4], args.build_config)


def test_an_options_file_may_spell_what_the_dict_left_unset():
    extra = {"cuda_graph_config": {"batch_sizes": [1, 2]}, "max_model_len": 64}
    args = TorchLlmArgs(**update_llm_args_with_extra_dict(TorchLlmArgs(model=NOWHERE).to_dict(), extra))
    assert (args.cuda_graph_config.max_batch_size, args.backend) == (2, "pytorch")
    assert TorchLlmArgs(**args.model_dump()).max_model_len == 64


def test_limits_are_held_to_a_build_config_and_from_kwargs_makes_one():
    with pytest.raises(ValueError, match=r"max_batch_size is 9.* 8"):
        LlmArgs(model=NOWHERE, build_config=BuildConfig(max_batch_size=8), max_batch_size=9)
    assert LlmArgs.from_kwargs(model=NOWHERE, max_num_tokens=7).build_config.max_num_tokens == 7


def test_graph_sizes_and_their_maximum_fill_each_other_in():
    args = TorchLlmArgs(model=NOWHERE, cuda_graph_padding_enabled=True, cuda_graph_max_batch_size=20)
    assert args.cuda_graph_batch_sizes == [1, 2, 4, 8, 16, 20]
    args.cuda_graph_max_batch_size = 3
    assert args.cuda_graph_batch_sizes == TorchLlmArgs._generate_cuda_graph_batch_sizes(3, True) == [1, 2, 3]
    assert PyTorchConfig(cuda_graph_batch_sizes=[4]).cuda_graph_max_batch_size == 4
    assert CudaGraphConfig(max_batch_size=5, enable_padding=False).batch_sizes == [1, 2, 3, 4, 5]
    both = TorchLlmArgs(
        model=NOWHERE, cuda_graph_config=CudaGraphConfig(batch_sizes=[3, 7], max_batch_size=7)
    )
    assert both.cuda_graph_config.batch_sizes == [3, 7]
    with pytest.raises(ValueError, match="only one of the two"):
        TorchLlmArgs(model=NOWHERE, cuda_graph_batch_sizes=[3, 7], cuda_graph_max_batch_size=64)
    assert TorchLlmArgs(model=NOWHERE, cuda_graph_config=None).to_dict()["cuda_graph_config"] is None


def test_policies_are_enums_and_none_leaves_a_default():
    config = SchedulerConfig(
        capacity_scheduler_policy=CapacitySchedulerPolicy.MAX_UTILIZATION, context_chunking_policy=None
    )
    assert config.capacity_scheduler_policy == CapacitySchedulerPolicy.MAX_UTILIZATION
    assert config.context_chunking_policy == ContextChunkingPolicy.FIRST_COME_FIRST_SERVED
    assert KvCacheConfig(free_gpu_memory_fraction=None) == KvCacheConfig()


def test_the_exported_classes_still_stand_for_a_recipes_sections(caplog):
    build = BuildConfig(max_batch_size=3)
    recipe = llmctl.load_recipe(values={"model": "a/b", "build": build})
    assert (recipe.build, build) == (build, recipe.build)
    assert isinstance(recipe.build, BuildConfig)
    assert not isinstance(recipe.build, KvCacheConfig)
    assert build.to_dict() == recipe.build.to_dict()

    plugins = build.plugin_config
    build.max_beam_width = 2
    build.lora_config.max_lora_rank, plugins.context_fmha = 4, True
    assert BuildConfig.from_dict(build.to_dict()).to_dict()["lora_config"] == {"max_lora_rank": 4}
    speculation = NGramDecodingConfig(prompt_lookup_num_tokens=2)
    runtime = llmctl.RuntimeConfig(speculative_config=speculation)
    recipe = llmctl.load_recipe(llmctl.Recipe(model="a/b", build=build, runtime=runtime))
    assert (recipe.build.enable_lora, recipe.runtime.peft_cache.max_adapter_size) == (True, 4)
    assert (recipe.build.max_batch_size, recipe.runtime.speculative_config.max_draft_len) == (3, 2)
    assert "context_fmha" in caplog.text


@pytest.mark.parametrize("kind", ["Eagle", "Eagle3", "Medusa"])
def test_speculation_that_is_lacking_can_be_imported_and_says_why_when_it_is_used(kind):
    config = getattr(llmctl, f"{kind}DecodingConfig")
    with pytest.raises(llmctl.InputError, match=f"{kind}DecodingConfig can't be used: .*trained heads"):
        config(max_draft_len=3)


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        (llmctl.DraftTargetDecodingConfig(max_draft_len=2, speculative_model_dir="c/d"), "DraftTarget"),
        (llmctl.DraftTargetDecodingConfig(max_draft_len=2, pytorch_weights_path="c/d"), "DraftTarget"),
        ({"decoding_type": "Draft_Target", "max_draft_len": 2, "speculative_model": "c/d"}, "DraftTarget"),
        ({"model": "c/d", "num_speculative_tokens": 2}, "DraftTarget"),
        (llmctl.MTPDecodingConfig(num_nextn_predict_layers=2, use_mtp_vanilla=False), "MTP"),
        ({"method": "qwen3_next_mtp", "model": "a/b", "num_speculative_tokens": 2}, "MTP"),
    ],
)
def test_drafters_are_named_as_in_either_tool(given, kind):
    for config in (given, llmctl.LlmArgs(model="a/b", speculative_config=given).speculative_config):
        own = llmctl.load_recipe(
            values={"model": "a/b", "speculative_config": config}
        ).runtime.speculative_config
        assert (own.decoding_type, own.max_draft_len) == (kind, 2)
        assert own.speculative_model_dir == ("c/d" if kind == "DraftTarget" else None)


def test_the_knobs_turn_graphs_off():
    knobs = llmctl.ExtendedRuntimePerfKnobConfig(cuda_graph_mode=False, multi_block_mode=True)
    recipe = llmctl.load_recipe(values={"model": "a/b", "extended_runtime_perf_knob_config": knobs})
    assert recipe.runtime.use_cuda_graph is False
