"""Running a batch on a kernel as a layer does, below the public functions."""

from vllm_attn_plugin.kernels.route import choose_route
from vllm_attn_plugin.kernels.shape import LayerShape


def lowered(kernel, batch, inputs):
    """Strictly, so that a fallback cannot pass for the kernel."""
    shape = LayerShape.of(inputs.query, inputs.key, inputs.value, inputs.scoring)
    route = choose_route(kernel, shape, shape.features | batch.features, strict=True)
    return route.lower(batch, shape, inputs.block_table)


def result_of(lowering, inputs):
    lowering.run(operands := inputs.operands())
    return operands.out
