"""Steps that only decode, at real shapes, over a KV cache whose unwritten and freed entries are NaN."""

import pytest
import torch

pytest.importorskip("triton")

from tests.decode_cases import LOADS, MODELS, decode_errors

pytestmark = pytest.mark.gpu
LARGE = {f"{count} sequences": [(37 * at % 1500, 1 + at % 2) for at in range(count)] for count in (24, 80)}
"""With `LOADS`, these reach each of the kernel's settings."""


@pytest.mark.parametrize("load", (LOADS | LARGE).values(), ids=LOADS | LARGE)
@pytest.mark.parametrize(("op", "options"), MODELS.values(), ids=MODELS)
def test_a_step_of_decodes(op, options, load):
    torch.manual_seed(0)
    errors = decode_errors(op, load, dtype=torch.bfloat16, device="cuda", **options)
    assert all(error < 1e-2 for error in errors), errors
