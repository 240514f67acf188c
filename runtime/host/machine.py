"""This machine's GPU and libraries, found without importing torch or TensorRT."""

import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

RTX, FULL = "tensorrt-rtx", "tensorrt"
INSTALL = {RTX: "pip install 'tensorrt-rtx>=1.5,<1.7'", FULL: "pip install 'tensorrt>=10.13,<12'"}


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
    attributes = driver.CUdevice_attribute
    try:
        device = _answer(driver.cuDeviceGet(0))
        name = _answer(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        major, minor = (
            _answer(driver.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        memory, release = _answer(driver.cuDeviceTotalMem(device)), _answer(driver.cuDriverGetVersion())
    except RuntimeError:
        return None
    return Gpu(name, f"sm{major}{minor}", memory, f"{release // 1000}.{release % 1000 // 10}")


def open_first_gpu() -> None:
    """Make its primary context, which torch shares. If that fails, torch will say why."""
    if (driver := _driver()) is not None:
        driver.cuDevicePrimaryCtxRetain(_answer(driver.cuDeviceGet(0)))


def gpu_count() -> int:
    """How many GPUs CUDA shows. Like `find_gpu`, and unlike NVML, this honours CUDA_VISIBLE_DEVICES."""
    if (driver := _driver()) is None:
        return 0
    status, count = driver.cuDeviceGetCount()
    return 0 if int(status) else count


def _driver() -> Any:
    """The driver's API, initialized. None where there is no driver, or it shows no GPU."""
    if sys.platform == "darwin":
        return None
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # The driver's library is not installed.
        return None
    return None if int(status) else driver


def _answer(result: tuple[Any, Any]) -> Any:
    status, value = result
    if int(status):
        raise RuntimeError(status)
    return value


def version_of(package: str) -> str | None:
    """The installed release of a package, also where it is installed under a name such as `tensorrt-cu13`."""
    for name in (package, f"{package}-cu13", f"{package}-cu12"):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None
