"""float32 linear layers through oneDNN."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap

# oneDNN repacks a weight on every call. A model up to this size keeps a packed copy instead.
MAX_PACKED_MODEL_BYTES = 2**30
_PACKED = "_vllm_attn_plugin_packed_weight"  # on a layer that keeps one; None until it is first used


class _PackedWeight(NamedTuple):
    packed: Tensor
    # Reloading writes through `.data`, which torch does not count. So each call compares this sample.
    diagonal: Tensor


def reset_packed_weights(model: torch.nn.Module) -> None:
    """If the model is small, each of its layers packs its weight anew when it is next used."""
    if sum(weight.nbytes for weight in model.parameters()) <= MAX_PACKED_MODEL_BYTES:
        for layer in model.modules():
            setattr(layer, _PACKED, None)


def _gemm(
    stock: Callable[..., Tensor], layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if x.dtype != torch.float32 or x.dim() < 2 or x.numel() == 0:
        return stock(layer, x, weight, bias)
    if hasattr(layer, _PACKED):
        kept, diagonal = getattr(layer, _PACKED), weight.diagonal()[:32]
        if kept is None or not torch.equal(kept.diagonal, diagonal):
            kept = _PackedWeight(torch.ops.mkldnn._reorder_linear_weight(weight), diagonal.clone())
            setattr(layer, _PACKED, kept)
        weight = kept.packed
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _edit(utils: ModuleType) -> None:
    if torch.backends.mkldnn.is_available():
        wrap(utils, "default_unquantized_gemm", _gemm, ["x", "weight", "bias"])


PATCH = Patch(
    "cpu_linear",
    purpose="float32 linear layers run on oneDNN",
    reason="torch would use MKL, which is slower on the few rows of a decode",
    scope="The CPU platform",
    exit="Once vLLM's PyPI wheel has CPU kernels",
    edits={"vllm.model_executor.layers.utils": _edit},
    skippable=False,
)
