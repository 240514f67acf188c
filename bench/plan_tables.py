"""`plan`'s answer as tables."""

from collections.abc import Iterator

from llmctl.bench.cells import Table, number, precision_text
from llmctl.bench.report import Report
from llmctl.runtime.scheduler.memory_plan import size_text

_SOURCES = {"data sheet": "from the data sheet, not measured", "table": "measured, but 16-bit is assumed"}


def plan_tables(report: Report) -> Iterator[Table]:
    ranks, length = report["tensor_parallel_size"], report["isl"] + report["osl"]
    answer = f"yes, with up to {report['max_sequences']:,} sequences of {length:,} tokens at once"
    yield Table(
        "Plan",
        [
            ["Model", report["model"]],
            ["Precision", precision_text(report)],
            [
                "Device",
                f"{ranks} x " * (ranks > 1) + f"{report['device']}, {size_text(report['device_bytes'])}",
            ],
            ["Fits", answer if report["fits"] else f"NO: {report['problem']}"],
        ],
    )
    yield Table("Memory of each rank" if ranks > 1 else "Memory", list(_memory(report)))
    if report["fits"]:
        yield Table(
            f"Ceiling, for {report['isl']:,} tokens in and {report['osl']:,} out", list(_speed(report))
        )


def _memory(report: Report) -> Iterator[list[str]]:
    yield ["Weights", size_text(report["weights_bytes"])]
    yield ["Activations", f"about {size_text(report['activation_bytes'])}"]
    if report["fits"]:
        yield ["KV cache", f"{size_text(report['cache_bytes'])}, bound by {report['cache_bound']}"]
    for window, size in report["cache_bytes_per_token"].items():
        layers = "full attention" if window == "full" else f"a window of {int(window):,}"
        yield [f"A token, in {layers}", size_text(size)]
    if state := report["state_bytes_per_sequence"]:
        yield ["A sequence's recurrent state", size_text(state)]


def _speed(report: Report) -> Iterator[list[str]]:
    if not (ceiling := report["ceiling"]):
        yield ["Unknown", "`bench` measures this device's rates, and gives its ceiling"]
        return
    alone, rates = ceiling["one_request"], ceiling["rates"]
    yield [f"{report['batch_size']:,} at once", f"{number(ceiling['output_tokens_per_s'])} output tokens/s"]
    yield [
        "One request",
        f"{number(alone['output_tokens_per_s'])} output tokens/s, TTFT {number(alone['ttft_ms'])} ms, "
        f"TPOT {number(alone['tpot_ms'])} ms",
    ]
    fp8 = f", FP8 {rates['fp8_flops'] / 1e12:,.0f}" * (rates["fp8_flops"] != rates["plain_flops"])
    yield [
        "Rates",
        f"{rates['read_bytes_per_s'] / 1e12:.2f} TB/s; 16-bit {rates['plain_flops'] / 1e12:,.0f}{fp8} "
        f"TFLOP/s ({_SOURCES[rates['source']]})",
    ]
