"""The GPUs that `plan` knows by name: their memory, and how fast they read and multiply."""

import re
from dataclasses import dataclass

from llmctl.bench.ceiling import KNOWN_RATES, Rates
from llmctl.recipes.build_options import GPU_NAMES
from llmctl.recipes.errors import InputError
from llmctl.runtime.host import machine

DEFAULT_CARD = "h100"


@dataclass(frozen=True)
class Card:
    name: str
    memory_bytes: int
    """What CUDA offers of it. For a CPU, what is free."""
    target: str | None
    """Its compute capability, spelled as in `build.targets`. None for a CPU."""
    rates: Rates | None

    @property
    def is_gpu(self) -> bool:
        return self.target is not None

    @property
    def runs_fp8(self) -> bool:
        """A CPU simulates it."""
        return self.target is None or int(self.target[2:]) >= 89


def _sheet(gigabytes_per_s: float, plain_teraflops: float, fp8_teraflops: float = 0) -> Rates:
    """Dense rates with float32 sums."""
    fp8 = fp8_teraflops or plain_teraflops
    return Rates(gigabytes_per_s * 1e9, fp8 * 1e12, plain_teraflops * 1e12, "data sheet")


_CARDS = {
    "t4": ("T4", 14.6, _sheet(320, 65)),
    "a10": ("A10", 22.1, _sheet(600, 125)),
    "a100": ("A100 80GB SXM", 79.2, _sheet(2039, 312)),
    "a100-40gb": ("A100 40GB", 39.4, _sheet(1555, 312)),
    "l4": ("L4", 22.0, _sheet(300, 121, 242)),
    "l40s": ("L40S", 44.4, _sheet(864, 362, 733)),
    "h100": ("H100 SXM", 79.2, KNOWN_RATES["NVIDIA H100 80GB HBM3"]),
    "h100-pcie": ("H100 PCIe", 79.2, _sheet(2000, 756, 1513)),
    "h100-nvl": ("H100 NVL", 93.1, _sheet(3900, 835, 1670)),
    "h200": ("H200", 139.8, KNOWN_RATES["NVIDIA H200"]),
    "b200": ("B200", 178.4, _sheet(7700, 2250, 4500)),
    "rtx3090": ("RTX 3090", 23.6, _sheet(936, 71)),
    "rtx4090": ("RTX 4090", 23.5, _sheet(1008, 165, 330)),
    "rtx5090": ("RTX 5090", 31.4, _sheet(1792, 209, 419)),
}
"""Each one's name, GiB and rates."""
CARDS = {
    key: Card(name, round(gib * 2**30), GPU_NAMES[key.partition("-")[0]], rates)
    for key, (name, gib, rates) in _CARDS.items()
}


def find_card(name: str | None) -> Card:
    """The card of this name, or `cpu`. By default this machine's GPU, and an H100 if it has none."""
    if name is None:
        gpu = machine.find_gpu()
        return this_card() if gpu else CARDS[DEFAULT_CARD]
    if name.lower() == "cpu":
        return _cpu()
    if card := _by_name(name):
        return card
    raise InputError(f"--gpu {name}: expected one of {', '.join(CARDS)}, or cpu")


def this_card() -> Card:
    """What an engine would run on here. Its rates are None unless they are known."""
    if (gpu := machine.find_gpu()) is None:
        return _cpu()
    known = _by_name(gpu.name)
    return Card(gpu.name, gpu.memory_bytes, gpu.target, known.rates if known else None)


def _cpu() -> Card:
    import psutil

    return Card("CPU", psutil.virtual_memory().available, None, None)


def _by_name(name: str) -> Card | None:
    """Also as the driver spells it, such as `NVIDIA A100-SXM4-40GB`."""
    words = set(re.split(r"[\s_-]+", re.sub(r"rtx[\s_-]+", "rtx", name.lower())))
    words -= {"nvidia", "tesla", "geforce", "sxm", "sxm4", "sxm5", "hbm3", "80gb"}
    return next((card for key, card in CARDS.items() if words == set(key.split("-"))), None)
