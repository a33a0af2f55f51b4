"""A probe's step, as vllm-ascend's runner would describe it."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionType

from vllm_attn_plugin.engine.layers import RoutedImpl
from vllm_attn_plugin.engine.policy import instance_of
from vllm_attn_plugin.engine.probe.probe_steps import NotProbedError
from vllm_attn_plugin.platforms.ascend import step_fields


def build_metadata(config: VllmConfig, builder: Any, layer: Any, step: dict[str, Any]) -> Any:
    from vllm_ascend.attention.utils import AscendCommonAttentionMetadata

    model, step = config.model_config, dict(step)
    if model.is_diffusion and not isinstance(layer.impl, RoutedImpl):
        raise NotProbedError("vllm-ascend sets a diffusion model's causal flags outside its builder")
    # The runner leaves these fields out of the metadata. They reach a builder only through our patches.
    held = {each.field: step.pop(each.field, None) for each in step_fields.needed_by(model)}
    lengths = step["seq_lens_cpu_upper_bound"]
    step |= {
        "seq_lens_cpu": lengths,
        "num_input_tokens": step["num_actual_tokens"],
        "attn_state": _attention_state(config, layer, step["query_start_loc_cpu"].diff(), lengths),
    }
    token = step_fields.current_fields.set(held)
    try:
        return builder.build(0, instance_of(AscendCommonAttentionMetadata, step))
    finally:
        step_fields.current_fields.reset(token)


def _attention_state(config: VllmConfig, layer: Any, rows: torch.Tensor, lengths: torch.Tensor) -> Any:
    """The `AscendAttentionState` that the runner would give this step, which picks the backend's path."""
    from vllm_ascend.attention.attention_v1 import AscendAttentionState as State

    if layer.attn_type == AttentionType.ENCODER_ONLY:
        return State.PrefillNoCache
    if config.model_config.runner_type == "pooling":
        return State.PrefillCacheHit
    if torch.equal(rows, lengths):
        return State.PrefillNoCache
    if (rows == 1).all():
        return State.DecodeOnly
    return State.ChunkedPrefill if config.scheduler_config.enable_chunked_prefill else State.PrefillCacheHit
