"""A model's kinds of attention layer, before any layer exists."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from vllm.config import ModelConfig, VllmConfig

from vllm_attn_plugin.engine.compat import kv_shape, layer_shapes
from vllm_attn_plugin.engine.reference import has_dense_layers, reading_of
from vllm_attn_plugin.engine.spans import runs_prompt_as_span
from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule, ScoreOptions


@dataclass(frozen=True)
class LayerKind:
    name: str
    count: int
    spec: LayerSpec


def is_encoder(model: ModelConfig) -> bool:
    """Whether vLLM or the reference has the model see each sequence whole."""
    masks = reading_of(model).masks
    bidirectional = any(mask.direction is Direction.BIDIRECTIONAL for mask in masks)
    # vLLM's answer overlooks the text's configuration.
    bidirectional = bidirectional or not getattr(model.hf_text_config, "is_causal", True)
    return model.attn_type == "encoder_only" or (model.runner_type == "pooling" and bidirectional)


def has_bidirectional_prompt(model: ModelConfig) -> bool:
    return any(mask.bidirectional_prompt for mask in reading_of(model).masks)


def prompt_as_span(model: ModelConfig, mask: MaskRule) -> MaskRule:
    """A bidirectional prompt runs as one span, if vLLM keeps spans for this model."""
    if mask.bidirectional_prompt and (model.is_mm_prefix_lm or runs_prompt_as_span(model)):
        return replace(mask, spans=True, longest_span=model.max_model_len)
    return replace(mask, direction=Direction.BY_STEP) if mask.bidirectional_prompt else mask


def layer_kinds(config: VllmConfig) -> list[LayerKind]:
    """The dense layers, on one rank. MLA, sparse, linear and state-space layers are not ours."""
    model = config.model_config
    if model is None or not has_dense_layers(model):
        return []
    read = reading_of(model).layers
    is_known = read and all(layer.reach_is_known for layer in read)
    layers = [(layer.spec, layer.cross) for layer in read] if is_known else _as_vllm_describes(model)
    return kinds_of([on_one_rank(config, _as_served(model, spec, cross)) for spec, cross in layers])


def kinds_of(specs: list[LayerSpec]) -> list[LayerKind]:
    """Layers that differ only in their scale are of one kind."""
    counts = Counter(replace(spec, scores=replace(spec.scores, scale=None)) for spec in specs)
    return [LayerKind(_name(spec), count, spec) for spec, count in counts.items()]


def _name(spec: LayerSpec) -> str:
    mask = spec.mask
    if spec.cached and mask.direction is Direction.BIDIRECTIONAL:
        return "cross attention"
    reach = "chunked" if mask.chunk else "sliding" if mask.window and not mask.keeps_prompt else "full"
    return f"{reach} {'decoder' if spec.cached else 'encoder'}"


def on_one_rank(config: VllmConfig, spec: LayerSpec) -> LayerSpec:
    """A whole layer, with this deployment's share of heads and its cache."""
    dtype, cache = config.model_config.dtype, config.cache_config
    ranks = config.parallel_config.tensor_parallel_size
    return replace(
        spec,
        num_heads=max(spec.num_heads // ranks, 1),
        num_kv_heads=max(spec.num_kv_heads // ranks, 1),
        dtype=dtype,
        kv_dtype=torch.float8_e4m3fn if spec.cached and cache.cache_dtype.startswith("fp8") else dtype,
        block_size=cache.block_size if cache.user_specified_block_size else None,
    )


def _as_served(model: ModelConfig, spec: LayerSpec, cross: bool) -> LayerSpec:
    mask = replace(spec.mask, spans=spec.mask.spans and model.is_mm_prefix_lm)
    if model.disable_sliding_window and not mask.keeps_prompt:
        mask = replace(mask, window=None)
    return replace(
        spec,
        mask=prompt_as_span(model, mask),
        cached=cross or spec.mask.direction is not Direction.BIDIRECTIONAL,
    )


def _as_vllm_describes(model: ModelConfig) -> list[tuple[LayerSpec, bool]]:
    """A first guess for a model whose reference cannot be read. Its layers have the last word when built."""
    text = model.hf_text_config
    usual = "sliding_attention" if model.get_sliding_window() else "full_attention"
    listed = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None)
    listed = listed or [usual] * (
        getattr(text, "decoder_layers", None) or model.get_total_num_hidden_layers()
    )
    # State-space hybrids say only which layers have attention.
    listed = [usual if layer_type in ("attention", "hybrid") else layer_type for layer_type in listed]
    specs = [
        _guessed_spec(model, index, "sliding" in layer_type)
        for index, layer_type in enumerate(listed)
        if layer_type in ("full_attention", "chunked_attention") or "sliding" in layer_type
    ]
    crossing = specs if model.is_encoder_decoder else []
    cross = [
        replace(spec, mask=MaskRule(Direction.BIDIRECTIONAL), scores=ScoreOptions()) for spec in crossing
    ]
    return [(spec, False) for spec in specs] + [(spec, True) for spec in cross]


def _guessed_spec(model: ModelConfig, index: int, sliding: bool) -> LayerSpec:
    direction = Direction.BY_SEQUENCE if model.is_diffusion else Direction.CAUSAL
    direction = Direction.BIDIRECTIONAL if is_encoder(model) else direction
    kv_heads, head_size = kv_shape(model, index)
    return LayerSpec(
        mask=MaskRule(
            direction,
            model.rswa_window or (model.get_sliding_window() if sliding else None),
            spans=direction is Direction.CAUSAL,
            longest_span=getattr(model.hf_config, "mm_tokens_per_image", 0),
            keeps_prompt=model.rswa_window is not None,
        ),
        scores=ScoreOptions(
            softcap=getattr(model.hf_text_config, "attn_logit_softcapping", None) or None,
            alibi=model.uses_alibi,
        ),
        num_heads=layer_shapes(model, index).total_num_attention_heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        value_size=head_size,
        dtype=model.dtype,
        kv_dtype=model.dtype,
    )
