"""Unquantised mixture-of-experts layers in torch, one expert at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

_ELEMENTWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
_DEFAULT_LIMIT = 7.0
_GPT_OSS = ApplyMoEActivationConfig(clamp_limit=_DEFAULT_LIMIT, alpha=1.702, beta=1.0)


class TorchExperts(UnquantizedFusedMoEMethod):
    is_monolithic = False  # the layer's router picks the experts

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        self.activation_config = ApplyMoEActivationConfig.from_configs(
            self.moe, self.get_fused_moe_quant_config(layer)
        )
        activate(torch.zeros(2), layer.activation.value, self.activation_config)  # fail early if unsupported

    def forward_native(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """The weighted sum of this rank's routed experts. The layer adds shared experts and other ranks."""
        if layer.expert_map is not None:  # -1 marks another rank's expert
            topk_ids = layer.expert_map[topk_ids]
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids[topk_ids >= 0].unique().tolist():
            rows, picks = torch.where(topk_ids == expert)
            weights = topk_weights[rows, picks, None]
            if layer.apply_router_weight_on_input:
                out.index_add_(0, rows, self._expert(layer, expert, x[rows] * weights.to(x.dtype)))
            else:
                out.index_add_(0, rows, self._expert(layer, expert, x[rows]) * weights)
        return out.to(x.dtype)

    def _expert(self, layer: Any, index: int, x: Tensor) -> Tensor:
        up_bias, down_bias = (
            (layer.w13_bias[index], layer.w2_bias[index]) if self.moe.has_bias else (None, None)
        )
        hidden = functional.linear(x, layer.w13_weight[index], up_bias)
        hidden = activate(hidden, layer.activation.value, self.activation_config)
        return functional.linear(hidden, layer.w2_weight[index], down_bias).float()


def activate(x: Tensor, name: str, config: ApplyMoEActivationConfig) -> Tensor:
    """Apply the activation `name`, which is a value of vLLM's `MoEActivation`."""
    if name.endswith("_no_mul"):
        return _ELEMENTWISE[name.removesuffix("_no_mul")](x)
    if name == "swigluoai":
        return _clamped_swiglu(x[..., ::2], x[..., 1::2], _GPT_OSS)
    gate, up = x.chunk(2, -1)
    if name == "swigluoai_uninterleave":
        return _clamped_swiglu(gate, up, config)
    if name == "silu" and config.clamp_limit is not None:
        return _clamped_swiglu(gate, up, ApplyMoEActivationConfig(clamp_limit=config.clamp_limit))
    if name == "swiglustep":
        limit = _DEFAULT_LIMIT if config.clamp_limit is None else config.clamp_limit
        return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if name not in _ELEMENTWISE:
        raise NotImplementedError(
            f"The CPU platform of vllm-attn-plugin has no experts with the activation {name}. "
            "Serve this model on an accelerator."
        )
    return _ELEMENTWISE[name](gate) * up


def _clamped_swiglu(gate: Tensor, up: Tensor, config: ApplyMoEActivationConfig) -> Tensor:
    gate, up = gate.clamp(max=config.clamp_limit), up.clamp(-config.clamp_limit, config.clamp_limit)
    return gate * (config.alpha * gate).sigmoid() * (up + config.beta)
