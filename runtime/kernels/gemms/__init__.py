"""Which kernels run each weight type's GEMM on a GPU."""

from llmctl.runtime.kernels.gemms.base import GpuGemm
from llmctl.runtime.kernels.gemms.blocks import BlockGemm
from llmctl.runtime.kernels.gemms.dense import DenseGemm
from llmctl.runtime.kernels.gemms.fp8 import ChannelGemm, Fp8Gemm
from llmctl.runtime.kernels.gemms.int4 import Int4Gemm
from llmctl.runtime.weights.block_linear import BlockLinear
from llmctl.runtime.weights.fp8_linear import ChannelLinear, Fp8Linear
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.nvfp4 import Nvfp4Linear

GPU_GEMMS: dict[type[Linear], type[GpuGemm]] = {
    Linear: DenseGemm,
    Fp8Linear: Fp8Gemm,
    ChannelLinear: ChannelGemm,
    Int4Linear: Int4Gemm,
    Nvfp4Linear: Int4Gemm,
    BlockLinear: BlockGemm,
}
"""A type that is not listed runs its plain GEMM. It does not inherit the kernels of its base class, which
know nothing of the tensors that it adds."""
