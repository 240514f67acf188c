"""Works around two faults of Triton's interpreter, neither of which compiled kernels have."""

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

TYPES = {tl.float32: np.float32, tl.float16: np.float16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}


def mend_interpreter(monkeypatch):
    def convert(values, source, target, rounding):
        """Its own rounding to FP8 drops the carry into the exponent, which halves some values."""
        converted = values.view(TYPES[source]).astype(TYPES[target])
        return converted.view(f"uint{target.primitive_bitwidth}")

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        """It turns loop bounds into ints in a way that NumPy 2.4 refuses."""
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
