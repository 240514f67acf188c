"""Ways to save the host's time on a GPU. One that is off has not run on a GPU yet.

`tools/host_settings.py` runs tests and measurements with any of them on.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class HostSettings:
    pinned_masks: bool = False
    """Grammars' masks are made in the memory that the GPU copies them from."""
    spread_draws: bool = False
    """With few rows of logits, many programs share each row's draw."""
    draw_graphs: bool = False
    """A small step's draws, and its n-gram drafts, replay a CUDA graph."""
    early_setup: bool = False
    """Threads make the CUDA context while torch is imported, and set Triton up while the weights load."""
    few_warm_ups: bool = False
    """Only the first shape of each kind runs before its graph is captured."""
    parallel_compile: bool = False
    """A model's first start compiles its kernels on several threads."""


HOST = HostSettings()
