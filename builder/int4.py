"""A product with 4-bit weights as ONNX, in the form that TensorRT runs as weight-only INT4."""

import math

from llmctl.builder.graph import Graph
from llmctl.runtime.weights.int4 import Int4Linear

LARGEST_BLOCK = 128


def int4_product(graph: Graph, x: str, linear: Int4Linear) -> str:
    """TensorRT takes no zero points, so its weights are `(code - 8) * scale`.

    What that leaves out, `(8 - zero) * scale`, is the same throughout a group. It is a second, small product
    with the sums of the groups' inputs.
    """
    if linear.smoothing is not None:
        x = graph.node("Mul", x, graph.weight(linear.smoothing))
    if linear.order is not None:
        x = graph.node("Gather", x, graph.weight(linear.order), axis=1)
    size, block = linear.group_size, math.gcd(linear.group_size, LARGEST_BLOCK)
    scales, zeros = linear.groups.permute(2, 1, 0)
    codes = graph.int4_weight(linear.codes())
    block_scales = graph.weight(scales.repeat_interleave(size // block, dim=1))
    weight = graph.node("DequantizeLinear", codes, block_scales, axis=1, block_size=block)
    y = graph.node("Gemm", x, weight, transB=1)
    if (zeros == 8).all():
        return y
    grouped = graph.node("Reshape", x, graph.node("Constant", value_ints=[0, len(linear.groups), size]))
    # Means, because a sum may overflow float16.
    means = graph.node("ReduceMean", grouped, graph.node("Constant", value_ints=[2]), keepdims=0)
    offsets = ((8 - zeros.float()) * scales.float() * size).to(scales.dtype)
    return graph.node("Add", y, graph.node("Gemm", means, graph.weight(offsets), transB=1))
