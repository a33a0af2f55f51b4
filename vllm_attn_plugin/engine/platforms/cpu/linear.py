"""float32 linear layers through oneDNN. torch would use MKL, which is slower on the few rows of a decode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import utils

from vllm_attn_plugin.kernels.memo import remembered
from vllm_attn_plugin.patches.wrapping import wrap

# oneDNN repacks a weight on every call. A model up to this size keeps a packed copy instead.
MAX_PACKED_MODEL_BYTES = 2**30
_KEEPS_PACKED_WEIGHT = "_vllm_attn_plugin_keeps_packed_weight"


def install() -> None:
    if torch.backends.mkldnn.is_available():
        wrap(utils, "default_unquantized_gemm", _gemm, ["x", "weight", "bias"])


def pack_if_small(model: torch.nn.Module) -> None:
    if sum(weight.nbytes for weight in model.parameters()) <= MAX_PACKED_MODEL_BYTES:
        for layer in model.modules():
            setattr(layer, _KEEPS_PACKED_WEIGHT, True)


def _gemm(
    stock: Callable[..., Tensor], layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if x.dtype != torch.float32 or x.dim() < 2 or x.numel() == 0:
        return stock(layer, x, weight, bias)
    if getattr(layer, _KEEPS_PACKED_WEIGHT, False):
        weight = remembered(weight, "packed", torch.ops.mkldnn._reorder_linear_weight)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
