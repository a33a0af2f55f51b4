"""Torch forms of what is not attention: hyper-connections and the router. `patch` is a `MonkeyPatch`."""

import torch
from torch.nn.functional import rms_norm, softplus
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch
from vllm.model_executor.layers.fused_moe import layer as experts
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

from tests.support.deepseek_v4.attention import InTorch
from vllm_attn_plugin.patching.registry import install, patches_in
from vllm_attn_plugin.platforms.cpu import policy


def _router(**options):
    def route(states, logits, indices_type, *, input_ids=None):
        scores, bias = softplus(logits.float()).sqrt(), options["e_score_correction_bias"]
        if options.get("bias_vl") is not None:
            bias = options["bias_vl"].where((input_ids == options["image_sentinel_lo"])[:, None], bias)
        hashed = options["hash_indices_table"]
        chosen = (
            (scores + bias).topk(options["top_k"]).indices if hashed is None else hashed[input_ids].long()
        )
        weights = scores.gather(1, chosen)
        return weights / weights.sum(1, keepdim=True) * options["routed_scaling_factor"], chosen.int()

    router = CPURouter(options["top_k"], options["global_num_experts"])
    router._compute_routing = route
    return router


class _Nothing:
    def __new__(cls, *args, **options):
        return None


def _common(patch):
    from vllm_attn_plugin.platforms.cpu.patches import cpu_experts

    install(*patches_in("vllm_attn_plugin.platforms.cpu.patches"))
    patch.setattr(policy, "UNSERVED", ())
    patch.setattr(torch.cuda, "Event", _Nothing)
    patch.setattr(torch.cuda, "Stream", _Nothing)
    patch.setattr(cpu_experts.PATCH, "install", lambda: None)  # the worker would wrap this router in its own
    patch.setattr(experts, "create_fused_moe_router", _router)


def for_v4(patch):
    """On Intel's model class, whose hyper-connections are the easiest to replace."""
    _common(patch)
    from vllm.models import deepseek_v4
    from vllm.models.deepseek_v4.attention import DeepseekV4Attention
    from vllm.models.deepseek_v4.xpu import model

    def before(residual, *args, **options):
        after, carried, _, mix = mhc_pre_delayed_torch(residual, *args, **options)
        return after, carried, (mix[..., None] * residual).sum(1)

    def between(states, streams, after, carried, *args):
        return (streams := mhc_post_torch(states, streams, after, carried)), *before(streams, *args)

    def last(streams, weight, scale, bias, norm_eps, eps):
        normed = rms_norm(streams.flatten(1), weight.shape[1:], eps=norm_eps)
        return (((normed @ weight.T * scale + bias).sigmoid() + eps)[..., None] * streams).sum(1)

    for name, function in {"MHCPreOp": before, "MHCFusedPostPreOp": between, "HCHeadOp": last}.items():
        patch.setattr(model, name, lambda function=function: function)
    patch.setattr(model, "DeepseekV4XPUAttention", type("Attention", (InTorch, DeepseekV4Attention), {}))
    patch.setitem(vars(deepseek_v4), "DeepseekV4ForCausalLM", model.DeepseekV4ForCausalLM)


def for_v41(patch):
    """On NVIDIA's model class."""
    _common(patch)
    from vllm.models.deepseek_v41.nvidia import model, vl_model

    def before(*args, pre_mix=None, x=None, norm_weight, norm_eps, **others):
        after, carried, states, mix = mhc_pre_delayed_torch(*args, pre_mix=pre_mix, x=x)
        return after, carried, rms_norm(states, states.shape[-1:], norm_weight, norm_eps), mix

    def between(states, streams, after, carried, *args, **options):
        streams = mhc_post_torch(states, streams, after, carried)
        return streams, *before(streams, *args, **options), None

    layer_class = type("Attention", (InTorch, model.DeepseekV4Attention), {})
    replacements = {
        "mhc_pre_delayed_tilelang": before,
        "mhc_post_tilelang": mhc_post_torch,
        "mhc_shifted_post_pre": between,
        "hc_expand": lambda states, copies: states[:, None].repeat(1, copies, 1),
        "hc_collapse_triton": lambda streams, mix: (mix[..., None] * streams).sum(1),
        "_select_dsv4_attn_cls": lambda config: layer_class,
    }
    for name, replacement in replacements.items():
        patch.setattr(model, name, replacement)
    patch.delattr(vl_model.DeepseekV41ForCausalLM, "get_model_state_cls")  # the CPU runner refuses any
