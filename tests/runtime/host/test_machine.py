"""The driver's answers are stood in for. tests/gpu compares the real ones with torch's."""

import pytest

from llmctl.runtime.host import machine

driver = pytest.importorskip("cuda.bindings.driver")
OK, NO_DEVICE = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_NO_DEVICE
MAJOR = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
ANSWERS = {
    "cuInit": lambda flags: (OK,),
    "cuDeviceGet": lambda ordinal: (OK, ordinal),
    "cuDeviceGetCount": lambda: (OK, 2),
    "cuDeviceGetName": lambda length, device: (OK, b"NVIDIA L4\0".ljust(length)),
    "cuDeviceGetAttribute": lambda attribute, device: (OK, 8 if attribute == MAJOR else 9),
    "cuDeviceTotalMem": lambda device: (OK, 2**34),
    "cuDriverGetVersion": lambda: (OK, 12080),
}


def no_library(flags):
    raise RuntimeError("libcuda.so.1 was not found")


@pytest.mark.parametrize(
    ("changed", "gpu", "count"),
    [
        ({}, machine.Gpu("NVIDIA L4", "sm89", 2**34, "12.8"), 2),
        ({"cuInit": no_library}, None, 0),
        ({"cuInit": lambda flags: (NO_DEVICE,)}, None, 0),
        (
            {"cuDeviceGet": lambda _: (NO_DEVICE, None), "cuDeviceGetCount": lambda: (NO_DEVICE, None)},
            None,
            0,
        ),
    ],
)
def test_the_gpu_is_what_the_driver_says(changed, gpu, count, monkeypatch):
    for name, answer in (ANSWERS | changed).items():
        monkeypatch.setattr(driver, name, answer)
    assert (machine.find_gpu.__wrapped__(), machine.gpu_count()) == (gpu, count)
