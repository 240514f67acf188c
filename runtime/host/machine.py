"""This machine's GPU and libraries, found without importing them."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata

RTX, FULL = "tensorrt-rtx", "tensorrt"
INSTALL = {RTX: "pip install 'tensorrt-rtx>=1.5,<1.7'", FULL: "pip install 'tensorrt>=10.13,<12'"}

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # From the driver's CUdevice_attribute.


@dataclass(frozen=True)
class Gpu:
    name: str
    target: str
    """Its compute capability, spelled as in `build.targets`."""
    memory_bytes: int
    cuda: str
    """The newest CUDA release that the driver runs."""

    def __str__(self) -> str:
        return f"{self.name} ({self.target})"


@cache
def find_gpu() -> Gpu | None:
    """The first GPU that CUDA shows. The driver answers much sooner than torch loads."""
    if (driver := _driver()) is None:
        return None
    device, major, minor, release = (ctypes.c_int() for _ in range(4))
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    failed = (
        driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        or driver.cuDriverGetVersion(ctypes.byref(release))
    )
    if failed:
        return None
    cuda = f"{release.value // 1000}.{release.value % 1000 // 10}"
    return Gpu(name.value.decode(), f"sm{major.value}{minor.value}", memory.value, cuda)


def gpu_count() -> int:
    driver, count = _driver(), ctypes.c_int()
    return 0 if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def version_of(package: str) -> str | None:
    """The installed release of a package, also where it is installed under a name such as `tensorrt-cu13`."""
    for name in (package, f"{package}-cu13", f"{package}-cu12"):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None
