"""Puts vllm-ascend's rotary embeddings in place of vLLM's, as its own worker does."""

import torch
from vllm.model_executor import custom_op
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm_ascend import utils
from vllm_ascend.ops import register_custom_ops, rotary_embedding  # noqa: F401  # the first declares the operator


@torch.library.impl("vllm::npu_rotary_embedding", "CPU")
def _rotate(positions, query, key, cos_sin_cache, head_size, rotary_dim, is_neox_style, *others):
    """Its own kernel takes a token at a time, which is too slow for Triton's interpreter."""
    return RotaryEmbedding.forward_static(
        positions, query, key, head_size, rotary_dim, cos_sin_cache, is_neox_style
    )


def register(config):
    """Of all the layers that it registers, the others need operators that the stand-in lacks."""
    # It serves one model in a process, and keeps that model's tables in globals.
    for name in ("_cos", "_sin", "_cos_mla", "_sin_mla", "_cos_sin_cache", "_cos_cache", "_sin_cache"):
        setattr(rotary_embedding, name, None)
    utils._IS_VL_MODEL = utils._HAS_ROPE = None
    utils.register_ascend_customop(config)
    for name in [name for name in custom_op.op_registry_oot if not name.endswith("RotaryEmbedding")]:
        del custom_op.op_registry_oot[name]
