import asyncio
import gc
import itertools
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import llmctl
from llmctl import LLM, BuildConfig, FailedOutput, InputError, KvCacheConfig, LlmctlError, SamplingParams
from llmctl.runtime.executor.client import Client
from llmctl.runtime.executor.executor import Executor
from tests.tiny_models import byte_tokenizer, reference_greedy, reference_model

SHORT = SamplingParams(max_tokens=8, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=2000, ignore_eos=True)
PROMPTS = ["Hello", "The capital of France is", "é", "x" * 70]
OPTIONS = {"backend": "torch", "dtype": "float32"}


@pytest.fixture
def llm(tiny_llama):
    with LLM(model=tiny_llama, max_batch_size=3, max_num_tokens=32, **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def greedy(tiny_llama):
    model, tokenizer = reference_model(tiny_llama), byte_tokenizer()
    return lambda prompt: reference_greedy(model, tokenizer.encode(prompt), 8)


def test_every_exported_name_exists():
    assert all(getattr(llmctl, name) for name in llmctl.__all__)


def test_generate_gives_the_tokens_of_transformers_in_order(llm, greedy):
    outputs = llm.generate(PROMPTS * 5, SHORT, use_tqdm=False)
    assert [output.prompt for output in outputs] == PROMPTS * 5
    assert [output.outputs[0].token_ids for output in outputs] == [greedy(prompt) for prompt in PROMPTS] * 5
    assert outputs[0].outputs[0].text == byte_tokenizer().decode(greedy("Hello"), skip_special_tokens=True)


def test_every_form_of_a_prompt_means_the_same(llm, greedy):
    ids = byte_tokenizer().encode("Hello")
    for prompt in ("Hello", ids, tuple(ids), {"prompt": "Hello"}, {"prompt_token_ids": ids}):
        assert llm.generate(prompt, SHORT).outputs[0].token_ids == greedy("Hello")
    outputs = llm.generate(iter([ids, "Hello"]), [SamplingParams(max_tokens=2, ignore_eos=True), SHORT])
    assert [output.outputs[0].token_ids for output in outputs] == [greedy("Hello")[:2], greedy("Hello")]
    assert llm.generate([]) == []


def test_chat_applies_the_template(llm, greedy):
    conversation, expected = [{"role": "user", "content": "Hi"}], greedy("<|user|>Hi<|end|><|assistant|>")
    assert llm.chat(conversation, SHORT).outputs[0].token_ids == expected
    assert [output.outputs[0].token_ids for output in llm.chat([conversation] * 2, SHORT)] == [expected] * 2


@pytest.mark.parametrize(
    "bad", ["", "x" * 3000, [1, 999], [-1], [1, 2.5], None, b"hi", {"x": 1}, "\udc80"], ids=range(9)
)
def test_a_bad_request_fails_alone(llm, greedy, bad):
    first, failed, last = llm.generate(["Hello", bad, "Hello"], SHORT)
    assert first.outputs[0].token_ids == last.outputs[0].token_ids == greedy("Hello")
    assert isinstance(failed, FailedOutput)
    assert failed.outputs[0].finish_reason == "error"
    with pytest.raises(InputError) as raised:
        llm.submit(bad).result()
    assert str(raised.value) == failed.error


def test_a_stream_adds_up_to_the_result(llm):
    params = SamplingParams(max_tokens=40, n=2, temperature=1, seed=3)
    deltas = list(llm.stream("Hello", params))
    for one in llm.generate("Hello", params).outputs:
        own = [delta for delta in deltas if delta.index == one.index]
        assert "".join(delta.text for delta in own) == one.text
        assert [token for delta in own for token in delta.token_ids] == one.token_ids
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + [one.finish_reason]


def test_threads_generate_and_cancel_while_others_run(llm, greedy):
    endless = llm.submit("Hello", ENDLESS)

    def work(prompt):
        abandoned = llm.submit(prompt, ENDLESS)
        next(iter(abandoned))
        return llm.generate(prompt, SHORT).outputs[0].token_ids, abandoned.result().outputs[0].finish_reason

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, PROMPTS)) == [(greedy(prompt), "cancelled") for prompt in PROMPTS]
    with pytest.raises(TimeoutError):
        endless.result(timeout=0)
    endless.cancel()
    (kept,) = endless.result().outputs
    assert (kept.finish_reason, kept.token_ids[:8]) == ("cancelled", greedy("Hello"))


def test_coroutines_await_stream_and_cancel(llm, greedy):
    async def streamed(handle):
        return [token async for delta in handle for token in delta.token_ids]

    async def main():
        endless = llm.submit("Hello", ENDLESS)
        task = asyncio.create_task(streamed(endless))
        awaited, tokens, refused = await asyncio.gather(
            llm.submit("é", SHORT),
            streamed(llm.submit("Hello", SHORT)),
            llm.submit(""),
            return_exceptions=True,
        )
        assert (awaited.outputs[0].token_ids, tokens) == (greedy("é"), greedy("Hello"))
        assert isinstance(refused, InputError)
        task.cancel()
        assert (await endless).outputs[0].finish_reason == "cancelled"

    asyncio.run(main())


def test_requests_are_read_only_a_few_batches_ahead(llm):
    counter = itertools.count()
    outputs = llm.generate_each(([1 + number % 200], SHORT) for number in counter)
    assert [output.prompt_token_ids for output in itertools.islice(outputs, 5)] == [[n] for n in range(1, 6)]
    assert next(counter) <= 5 + 4 * 3 + 1


def test_ctrl_c_cancels_that_calls_requests_and_the_llm_goes_on(llm, greedy, monkeypatch):
    submitted, submit = [], Client.open

    def interrupting(client, *arguments):
        submitted.append(submit(client, *arguments))
        if len(submitted) == 4:
            threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        return submitted[-1]

    monkeypatch.setattr(Client, "open", interrupting)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b", "c", "d"], ENDLESS)
    signal.signal(signal.SIGINT, before)
    assert llm.generate("Hello", SHORT).outputs[0].token_ids == greedy("Hello")
    assert [request.outputs[0].finish_reason for request, _ in submitted[:4]] == ["cancelled"] * 4


@pytest.mark.parametrize("how", ["shutdown", "collected"])
def test_the_end_of_an_llm_releases_its_executor_and_thread(tiny_llama, how):
    llm = LLM(tiny_llama, **OPTIONS)
    thread = llm._client._thread._thread
    executor = weakref.ref(thread._args[0])
    if how == "shutdown":
        handles = [llm.submit("Hello", ENDLESS) for _ in range(3)]
        llm.shutdown()
        llm.shutdown()
        assert [handle.result(0).outputs[0].finish_reason for handle in handles] == ["cancelled"] * 3
        with pytest.raises(LlmctlError, match="shut down"):
            llm.generate("Hello")
    else:
        handle = llm.submit("Hello", SHORT)
        del llm
        assert handle.result().outputs[0].finish_reason == "length"
        del handle
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
    assert executor() is None


def test_a_broken_executor_fails_its_callers_and_hangs_none(llm, monkeypatch):
    monkeypatch.setattr(Executor, "step", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.generate("Hello")
    with pytest.raises(LlmctlError, match="has stopped"):
        llm.generate("Hello")


def test_saving_keeps_the_build_limits_and_the_tokens(tiny_llama, tmp_path):
    quantization = {"kv_cache": "fp8", "calibration": {"dataset": "self", "samples": 2, "max_seq_len": 16}}
    build, cache = BuildConfig(max_batch_size=8), KvCacheConfig(enable_block_reuse=False)
    with LLM(
        tiny_llama,
        backend="torch",
        quantization=quantization,
        build_config=build,
        max_batch_size=2,
        kv_cache_config=cache,
    ) as llm:
        assert (llm.args.build.max_batch_size, llm.args.runtime.max_batch_size) == (8, 2)
        expected = llm.generate("Hello", SHORT).outputs[0].token_ids
        llm.save(tmp_path / "saved")
    moved = (tmp_path / "saved").rename(tmp_path / "moved")
    with LLM(moved) as llm:
        assert (llm.args.build.max_batch_size, llm.args.runtime.max_batch_size) == (8, None)
        assert (llm.args.quantization.algo, llm.args.runtime.kv_cache_config) == ("fp8", cache)
        assert llm.generate("Hello", SHORT).outputs[0].token_ids == expected
    with pytest.raises(InputError, match=r"is 9.*at most 8"):
        LLM(moved, max_batch_size=9)
    with pytest.raises(InputError, match="fixed when it is built"):
        LLM(moved, quantization=None)


@pytest.mark.parametrize("speculation", [llmctl.LookaheadDecodingConfig(), llmctl.NGramDecodingConfig()])
def test_typed_executor_options_reach_it_and_survive_saving(tiny_llama, greedy, tmp_path, speculation):
    options = {
        "speculative_config": speculation,
        "scheduler_config": llmctl.SchedulerConfig(capacity_scheduler_policy="max_utilization"),
    }
    with LLM(tiny_llama, **OPTIONS, **options) as llm:
        assert [out.outputs[0].token_ids for out in llm.generate(PROMPTS, SHORT)] == list(
            map(greedy, PROMPTS)
        )
        assert "".join(delta.text for delta in llm.stream("Hello", SHORT)) == llm.tokenizer.decode(
            greedy("Hello")
        )
        llm.save(tmp_path / "saved")
    with LLM(tmp_path / "saved") as llm:
        assert llm.args.runtime.speculative_config.to_dict() == speculation.to_dict()
        assert llm.args.runtime.scheduler_config.capacity_scheduler_policy == "MAX_UTILIZATION"


def test_cache_events_are_read_once(llm, tiny_llama):
    with pytest.raises(InputError, match="event_buffer_max_size"):
        llm.get_kv_cache_events()
    with LLM(tiny_llama, **OPTIONS, kv_cache_config=KvCacheConfig(event_buffer_max_size=16)) as keeping:
        keeping.generate("x" * 70, SHORT)
        assert {event["type"] for event in keeping.get_kv_cache_events()} == {"stored"}
        assert keeping.get_kv_cache_events() == []


def test_what_is_not_supported_is_refused(llm, tiny_llama):
    with pytest.raises(InputError, match="must be a LoRARequest"):
        llm.generate(["Hello"], lora_request=object())
    with pytest.raises(InputError, match="1 sampling_params for 2 prompts"):
        llm.generate(["a", "b"], [SHORT])
    with pytest.raises(InputError, match="did you mean 'dtype'"):
        LLM(tiny_llama, dtyp="auto")


def test_a_request_after_a_failure_has_the_failures_exit_status(tiny_llama, monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError

    with LLM(tiny_llama) as llm:
        monkeypatch.setattr("llmctl.runtime.executor.runner.Runner.forward", run_out)
        for _ in range(2):
            with pytest.raises(LlmctlError, match="ran out of memory") as raised:
                llm.generate("Hello")
            assert raised.value.exit_status == 2
