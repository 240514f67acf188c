"""A recipe's `runtime.peft_cache_config`."""

from pydantic import Field, NonNegativeInt, PositiveInt

from llmctl.recipes.section import Section


class PeftCacheConfig(Section):
    """Where LoRA adapters are kept. The device's pool and the host's both drop the least recently used."""

    max_adapter_size: PositiveInt = 64
    """The highest rank that an adapter may have."""
    optimal_adapter_size: PositiveInt = 8
    """The device pool's page, in ranks. An adapter takes whole pages."""
    device_cache_percent: float | None = Field(None, gt=0, le=1)
    """The device pool's share of the memory left after weights and activations, from 0 to 1. Default: 0.02,
    or one adapter of the highest rank if that is more."""
    num_device_module_layer: NonNegativeInt = 0
    """Size the device pool for this many projections of the highest rank instead. A layer has seven."""
    host_cache_size: NonNegativeInt = 2**30
    """Bytes of adapters kept on the host, besides those that unfinished requests use."""
    num_host_module_layer: NonNegativeInt = 0
    """Size the host pool for this many projections of the highest rank instead."""
    lora_prefetch_dir: str | None = Field(None, min_length=1)
    """A folder whose subfolders are adapters. They are read at the start, and requests may name them."""
    num_put_workers: PositiveInt = 1
    """Has no effect, and gets a warning: an adapter is read by the thread that submits it."""
    num_ensure_workers: PositiveInt = 1
    """Has no effect, and gets a warning: adapters are copied on the stream that runs the model."""
    num_copy_streams: PositiveInt = 1
    """Has no effect, and gets a warning, for the same reason."""
    max_pages_per_block_host: PositiveInt = 24
    """Has no effect, and gets a warning: pages are not grouped in blocks."""
    max_pages_per_block_device: PositiveInt = 8
    """Has no effect, and gets a warning, for the same reason."""

    def idle_keys(self) -> dict[str, str]:
        """The keys that are set but can have no effect, with the reason."""
        reasons = {"num_put_workers": "an adapter is read by the thread that submits it"}
        reasons |= dict.fromkeys(
            ("num_ensure_workers", "num_copy_streams"),
            "adapters are copied on the stream that runs the model",
        )
        reasons |= dict.fromkeys(
            ("max_pages_per_block_host", "max_pages_per_block_device"), "pages are not grouped in blocks"
        )
        if self.num_device_module_layer:
            reasons["device_cache_percent"] = "num_device_module_layer sizes that pool"
        if self.num_host_module_layer:
            reasons["host_cache_size"] = "num_host_module_layer sizes that pool"
        return self.changed(reasons)
