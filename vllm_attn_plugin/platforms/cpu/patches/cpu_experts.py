"""Mixture-of-experts layers get our experts, and the router of vLLM's own CPU build."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _torch_router(create: Callable[..., Any], **options: Any) -> Any:
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

    if options["zero_expert_type"] or options["scoring_func"] == "sqrtsoftplus":
        raise NotImplementedError(
            "The CPU platform of vllm-attn-plugin cannot route to zero experts, or by sqrtsoftplus scores. "
            "Serve this model on an accelerator."
        )
    grouped_or_custom = options["use_grouped_topk"] or options["custom_routing_function"]
    if options["e_score_correction_bias"] is not None and not grouped_or_custom:
        # With softmax scores, only the router's grouped form reads the bias.
        options |= {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
    taken = inspect.signature(CPURouter).parameters  # the other options tune GPU kernels
    return CPURouter(**{name: value for name, value in options.items() if name in taken})


def _edit_layer(module: ModuleType) -> None:
    read = ["zero_expert_type", "scoring_func", "use_grouped_topk", "e_score_correction_bias"]
    wrap(module, "create_fused_moe_router", _torch_router, read)


def _edit_method(module: ModuleType) -> None:
    from vllm.model_executor.custom_op import op_registry_oot

    from vllm_attn_plugin.platforms.cpu.experts import TorchExperts

    stock = member(module, "UnquantizedFusedMoEMethod")
    if stock.__name__ not in op_registry_oot:
        stock.register_oot(TorchExperts)


PATCH = Patch(
    "cpu_experts",
    purpose="Unquantised mixture-of-experts layers run in torch",
    reason="vLLM leaves the experts to an out-of-tree platform, and routes with CUDA operators",
    scope="The CPU platform",
    exit="Once vLLM's PyPI wheel has CPU kernels",
    skippable=False,
    edits={
        "vllm.model_executor.layers.fused_moe.layer": _edit_layer,
        "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method": _edit_method,
    },
)
