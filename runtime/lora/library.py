"""The host's cache of adapters."""

import os
import threading
from collections import OrderedDict
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from llmctl.recipes.errors import InputError
from llmctl.recipes.lora_options import PeftCacheConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.peft_config import CONFIG, WEIGHTS, PeftConfig
from llmctl.runtime.host.files import expand_path
from llmctl.runtime.lora.adapter import Adapter, read_adapter
from llmctl.runtime.scheduler.request import LoRARequest


class AdapterLibrary:
    """Reads an adapter again only if its files have changed or it was dropped. Any thread may use it."""

    def __init__(self, checkpoint: Checkpoint, options: PeftCacheConfig, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._checkpoint, self._options, self._lock = checkpoint, options, threading.Lock()
        self._recent: OrderedDict[tuple, Adapter] = OrderedDict()
        self._alive: WeakValueDictionary[tuple, Adapter] = WeakValueDictionary()
        """Also holds those that only unfinished requests keep."""
        self._folders: dict[str | int, Path] = {}
        """Where each name and id was last found, for requests that give no path."""
        self._capacity = options.num_host_module_layer * options.max_adapter_size or options.host_cache_size
        self._load = self.num_reads = 0
        if options.lora_prefetch_dir:
            self._prefetch(expand_path(options.lora_prefetch_dir))

    def get(self, request: LoRARequest) -> Adapter:
        if not isinstance(request, LoRARequest):
            raise InputError(f"lora_request must be a LoRARequest(name, id, path), not {request!r:.60}")
        with self._lock:
            known = self._folders.get(request.lora_name) or self._folders.get(request.lora_int_id)
            folder = expand_path(request.lora_path).absolute() if request.lora_path else known
            if folder is None:
                raise InputError(f"the adapter {request.lora_name!r} is not known yet; give its path")
            adapter = self._fetch(folder)
            self._folders |= {request.lora_name: folder, request.lora_int_id: folder}
            return adapter

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
            self._load = 0

    def _fetch(self, folder: Path) -> Adapter:
        if not os.path.isdir(folder):  # Unlike pathlib, it never raises, whatever the name.
            raise InputError(
                f"{folder!s:.500} is not an adapter: no such folder; give a folder that PEFT saved"
            )
        files = [(folder / name).stat() for name in (CONFIG, WEIGHTS) if (folder / name).is_file()]
        key = (folder, *((file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files))
        if (adapter := self._alive.get(key)) is None:
            adapter = self._alive[key] = self._read(folder)
            self.num_reads += 1
        self._load += 0 if key in self._recent else self._size(adapter)
        self._recent[key] = adapter
        self._recent.move_to_end(key)
        while self._load > self._capacity:
            self._load -= self._size(self._recent.popitem(last=False)[1])
        return adapter

    def _read(self, folder: Path) -> Adapter:
        """An infinite factor would spoil its whole step, whose other rows multiply it by 0."""
        adapter = read_adapter(PeftConfig.read(folder), self._checkpoint)
        for name, (a, b, scaling) in adapter.factors.items():
            peaks = float(a.float().abs().max()), float(b.float().abs().max()) * abs(scaling)
            if not all(peak <= torch.finfo(self._dtype).max for peak in peaks):
                dtype = str(self._dtype).removeprefix("torch.")
                remedy = "set dtype: bfloat16 or float32" if dtype == "float16" else "check its lora_alpha"
                raise InputError(f"{folder}: the adapter's values for {name} overflow {dtype}; {remedy}")
        return adapter

    def _size(self, adapter: Adapter) -> int:
        """In the unit of `_capacity`: ranks of projections if the options count those, else bytes."""
        return adapter.rank * len(adapter.factors) if self._options.num_host_module_layer else adapter.nbytes

    def _prefetch(self, parent: Path) -> None:
        folders = sorted(config.parent.absolute() for config in parent.glob(f"*/{CONFIG}"))
        if not folders:
            raise InputError(
                f"peft_cache_config.lora_prefetch_dir: {parent} has no subfolder with an {CONFIG}"
            )
        for folder in folders:
            self._fetch(folder)
            self._folders[folder.name] = folder
            if folder.name.isdecimal():
                self._folders[int(folder.name)] = folder
