"""Finding NaN and infinity in a checkpoint by their bits, which needs no torch."""

import json
import re
from pathlib import Path

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import tensor_names

NOT_FINITE = {
    "F32": ("<u4", 0x7F800000),
    "F16": ("<u2", 0x7C00),
    "BF16": ("<u2", 0x7F80),
    "F8_E4M3": ("u1", 0x7F),
}
"""By safetensors' name for a type: an integer of its size, and the bits that all such values have set."""
BYTES_AT_ONCE = 2**20


def require_finite(path: Path) -> None:
    """Buffers such as attention masks are passed over: they may hold infinities, and are never read."""
    import numpy as np

    names = [name for name in tensor_names(path) if re.search(r"(weight|bias|scales?)$", name)]
    with path.open("rb") as file:  # As bytes, since NumPy has no type for bfloat16 or FP8.
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
        for name in names:
            if (entry := header[name])["dtype"] not in NOT_FINITE:
                continue
            (kind, bits), (start, end) = NOT_FINITE[entry["dtype"]], entry["data_offsets"]
            file.seek(data + start)
            for at in range(start, end, BYTES_AT_ONCE):
                if (np.frombuffer(file.read(min(BYTES_AT_ONCE, end - at)), kind) & bits).max() == bits:
                    raise InputError(f"{path}: {name} holds NaN or infinity; the checkpoint is damaged")
