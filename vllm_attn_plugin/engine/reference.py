"""A model's reference, read once, as far as it applies to this deployment."""

from copy import deepcopy
from dataclasses import replace

from vllm.config import ModelConfig

from vllm_attn_plugin.models.disputes import followed_rule
from vllm_attn_plugin.models.reading import Reading, ReferenceLayer
from vllm_attn_plugin.models.reference import read_reference
from vllm_attn_plugin.models.spec import Direction

_READING = "_vllm_attn_plugin_reading"


def reading_of(model: ModelConfig) -> Reading:
    """Kept on the configuration, so that it reaches the workers and they all agree."""
    if _READING not in vars(model):
        vars(model)[_READING] = _read(model)
    return vars(model)[_READING]


def is_sparse(model: ModelConfig) -> bool:
    """Unlimited-OCR-2 selects keys itself, yet builds dense layers and reads a stock backend's metadata."""
    return getattr(model.hf_text_config, "unlimited_ocr2", False)


def has_dense_layers(model: ModelConfig) -> bool:
    return not (model.use_mla or model.is_attention_free or is_sparse(model))


def _read(model: ModelConfig) -> Reading:
    if not has_dense_layers(model):
        return Reading(problem="it has no dense attention layer")
    if model.runner_type == "draft":
        return Reading(problem="it only drafts")
    if model.is_diffusion or model.rswa_window is not None:
        return Reading(
            problem="its rule changes from step to step, which one run of its reference cannot show"
        )
    config = model.hf_config
    if model.disable_sliding_window and "sliding_attention" in (
        getattr(model.hf_text_config, "layer_types", None) or ()
    ):
        config = deepcopy(config)  # vLLM has erased the window, which these layers cannot run without
        config.get_text_config().sliding_window = 2**30
    # Before any conversion for pooling, and whichever of vLLM's classes serves it.
    architecture = next(iter(getattr(config, "architectures", None) or model.architectures), None)
    reading = read_reference(config, architecture, model.trust_remote_code, model.max_model_len)
    return replace(reading, layers=tuple(_as_deployed(model, layer) for layer in reading.layers))


def _as_deployed(model: ModelConfig, layer: ReferenceLayer) -> ReferenceLayer:
    mask = layer.spec.mask
    if mask.spans and _takes_images(model):
        mask = replace(mask, longest_span=getattr(model.hf_config, "mm_tokens_per_image", 0))
    elif mask.spans:
        mask = replace(mask, spans=False, clamp_spans=False)
    if mask.bidirectional_prompt and model.runner_type == "pooling":  # all of a sequence is its prompt
        mask = replace(mask, direction=Direction.BIDIRECTIONAL, bidirectional_prompt=False, clamp_spans=False)
    mask, dispute = followed_rule(model.hf_text_config.model_type, mask)
    return replace(layer.with_mask(mask), dispute=dispute)


def _takes_images(model: ModelConfig) -> bool:
    media = model.multimodal_config
    if model.is_mm_prefix_lm:
        return True
    return media is not None and media.get_limit_per_prompt("image") > 0
