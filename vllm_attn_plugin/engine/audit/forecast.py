"""Predicts a model's kinds of attention layer from its configuration, before any layer exists."""

from collections import Counter
from dataclasses import replace

from vllm.config import VllmConfig

from vllm_attn_plugin.engine.audit.deployed_reading import has_dense_layers
from vllm_attn_plugin.engine.audit.layer_arguments import cache_dtype
from vllm_attn_plugin.engine.compat import kv_shape, layer_shapes
from vllm_attn_plugin.engine.layers import LayerKind
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule, ScoreOptions


def is_encoder(config: VllmConfig) -> bool:
    """Whether the model is a bidirectional encoder, according to vLLM or to the reference."""
    model, masks = config.model_config, forecast_of(config).reading.masks
    bidirectional = any(mask.direction is Direction.BIDIRECTIONAL for mask in masks)
    # `attn_type` overlooks `is_causal` in the text model's configuration.
    bidirectional = bidirectional or not getattr(model.hf_text_config, "is_causal", True)
    return model.attn_type == "encoder_only" or (model.runner_type == "pooling" and bidirectional)


def has_bidirectional_prompt(config: VllmConfig) -> bool:
    return any(mask.bidirectional_prompt for mask in forecast_of(config).reading.masks)


def with_prompt_rule(config: VllmConfig, mask: MaskRule) -> MaskRule:
    """`mask`, with a bidirectional prompt as it will run: as one span, or else by each step's causal flag."""
    model = config.model_config
    if mask.bidirectional_prompt and (model.is_mm_prefix_lm or forecast_of(config).prompt_is_span):
        return replace(mask, spans=True, longest_span=model.max_model_len)
    return replace(mask, direction=Direction.BY_STEP) if mask.bidirectional_prompt else mask


def layer_kinds(config: VllmConfig) -> list[LayerKind]:
    """The dense layers that one rank will build. MLA, sparse, linear and state-space layers are left out."""
    if not has_dense_layers(config.model_config):
        return []
    read = forecast_of(config).reading.layers
    is_known = read and all(layer.reach_is_known for layer in read)
    layers = [(layer.spec, layer.cross) for layer in read] if is_known else _as_vllm_describes(config)
    return kinds_of([on_one_rank(config, _as_served(config, spec, cross)) for spec, cross in layers])


def kinds_of(specs: list[LayerSpec]) -> list[LayerKind]:
    """Group layers that differ only in their scale."""
    counts = Counter(replace(spec, scores=replace(spec.scores, scale=None)) for spec in specs)
    return [LayerKind(_name(spec), count, spec) for spec, count in counts.items()]


def _name(spec: LayerSpec) -> str:
    mask = spec.mask
    if spec.latent:
        return "sparse latent decoder" if spec.latent.top_k else "latent decoder"
    if spec.cached and mask.direction is Direction.BIDIRECTIONAL:
        return "cross attention"
    reach = "chunked" if mask.chunk else "sliding" if mask.window and not mask.keeps_prompt else "full"
    return f"{reach} {'decoder' if spec.cached else 'encoder'}"


def on_one_rank(config: VllmConfig, spec: LayerSpec) -> LayerSpec:
    """`spec`, which has all of a layer's heads, with one rank's share of them and this deployment's cache."""
    dtype, cache = config.model_config.dtype, config.cache_config
    ranks = config.parallel_config.tensor_parallel_size
    return replace(
        spec,
        num_heads=max(spec.num_heads // ranks, 1),
        num_kv_heads=max(spec.num_kv_heads // ranks, 1),
        dtype=dtype,
        kv_dtype=cache_dtype(cache.cache_dtype, dtype) if spec.cached else dtype,
        block_size=cache.block_size if cache.user_specified_block_size else None,
    )


def _as_served(config: VllmConfig, spec: LayerSpec, cross: bool) -> LayerSpec:
    model = config.model_config
    mask = replace(spec.mask, spans=spec.mask.spans and model.is_mm_prefix_lm)
    if model.disable_sliding_window and not mask.keeps_prompt:
        mask = replace(mask, window=None)
    return replace(
        spec,
        mask=with_prompt_rule(config, mask),
        cached=cross or spec.mask.direction is not Direction.BIDIRECTIONAL,
    )


def _as_vllm_describes(config: VllmConfig) -> list[tuple[LayerSpec, bool]]:
    """A guess at each layer, and whether it is cross attention, where the reference cannot be read."""
    model, text = config.model_config, config.model_config.hf_text_config
    usual = "sliding_attention" if model.get_sliding_window() else "full_attention"
    listed = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None)
    listed = listed or [usual] * (
        getattr(text, "decoder_layers", None) or model.get_total_num_hidden_layers()
    )
    # State-space hybrids say only which layers have attention.
    listed = [usual if layer_type in ("attention", "hybrid") else layer_type for layer_type in listed]
    specs = [
        _guessed_spec(config, index, "sliding" in layer_type)
        for index, layer_type in enumerate(listed)
        if layer_type in ("full_attention", "chunked_attention") or "sliding" in layer_type
    ]
    crossing = specs if model.is_encoder_decoder else []
    cross = [
        replace(spec, mask=MaskRule(Direction.BIDIRECTIONAL), scores=ScoreOptions()) for spec in crossing
    ]
    return [(spec, False) for spec in specs] + [(spec, True) for spec in cross]


def _guessed_spec(config: VllmConfig, index: int, sliding: bool) -> LayerSpec:
    model = config.model_config
    direction = Direction.BY_SEQUENCE if model.is_diffusion else Direction.CAUSAL
    direction = Direction.BIDIRECTIONAL if is_encoder(config) else direction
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
