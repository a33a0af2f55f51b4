"""The rules of DeepSeek V4.1, from its configuration: transformers has no code for it."""

from dataclasses import replace
from typing import Any

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from vllm_attn_plugin.models.positions.rule import Layout, PositionRule
from vllm_attn_plugin.models.reading import Reading, ReferenceLayer
from vllm_attn_plugin.models.spec import LayerSpec, MaskRule, ScoreOptions
from vllm_attn_plugin.visibility.latent import LatentRule

MODEL_TYPE = "deepseek_v41"


def stated_reading(config: Any) -> Reading:
    try:
        rotations = {has_groups: _rotation(config, has_groups) for has_groups in (False, True)}
        layers = tuple(_layer(config, index, rotations) for index in range(config.num_hidden_layers))
    except (AttributeError, LookupError, TypeError) as error:
        return Reading(problem=f"its configuration does not state its rules: {error}")
    return Reading(layers, layer_count=len(layers), is_stated=True)


def _layer(config: Any, index: int, rotations: dict[bool, PositionRule]) -> ReferenceLayer:
    ratio, size = config.compress_ratios[index], config.head_dim
    has_indexer = bool(ratio) and index in config.index_source_layer_ids
    spec = LayerSpec(
        mask=MaskRule(window=config.sliding_window),  # in an image too
        scores=ScoreOptions(size**-0.5, sinks=True),
        num_heads=config.num_attention_heads,
        num_kv_heads=1,
        head_size=size,
        value_size=size,
        dtype=torch.bfloat16,
        kv_dtype=torch.bfloat16,
        latent=LatentRule(config.index_topk, ratio, not has_indexer) if ratio else LatentRule(),
    )
    layer = ReferenceLayer(index, spec, positions=(rule := rotations[bool(ratio)]))
    if not has_indexer:
        return layer
    width = config.index_head_dim
    return replace(
        layer, indexer_positions=replace(rule, head_size=width, first_channel=width - config.qk_rope_head_dim)
    )


def _rotation(config: Any, has_groups: bool) -> PositionRule:
    """Layers with groups have a base of their own, and YaRN without its magnitude."""
    parameters = {"rope_type": "default", "rope_theta": config.rope_theta}
    if has_groups:
        stated = config.rope_parameters.get("compress", config.rope_parameters)
        parameters = stated | {"rope_theta": config.compress_rope_theta}
    width, longest = config.qk_rope_head_dim, config.max_position_embeddings
    like = LlamaConfig(head_dim=width, max_position_embeddings=longest, rope_parameters=parameters)
    frequencies = tuple(LlamaRotaryEmbedding(like).inv_freq.tolist())
    return PositionRule(
        config.head_dim, frequencies, Layout.PAIRS, config.head_dim - width, plain_magnitude=1.0
    )
