"""A model's reference, read once, as far as it applies to this deployment."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from vllm.config import ModelConfig

from vllm_attn_plugin.models.disputes import as_we_follow
from vllm_attn_plugin.models.reading import Reading, ReferenceLayer
from vllm_attn_plugin.models.reference import read_reference
from vllm_attn_plugin.models.spec import Direction

_READING = "_vllm_attn_plugin_reading"
_CHECKPOINT_CONFIG = "_vllm_attn_plugin_checkpoint_config"


def keep_checkpoint_config(model: ModelConfig) -> None:
    vars(model)[_CHECKPOINT_CONFIG] = deepcopy(model.hf_config)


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
    reading = _read_under(model, vars(model).pop(_CHECKPOINT_CONFIG, model.hf_config))
    # A hook may have learnt from fields that only vLLM knows that this checkpoint is bidirectional.
    made_bidirectional = getattr(model.hf_text_config, "is_causal", True) is False
    if made_bidirectional and any(mask.direction is Direction.CAUSAL for mask in reading.masks):
        reading = _read_under(model, model.hf_config)
    return replace(reading, layers=tuple(_as_deployed(model, layer) for layer in reading.layers))


def _read_under(model: ModelConfig, config: Any) -> Reading:
    if model.disable_sliding_window:
        config = deepcopy(config)  # vLLM has erased the window, which sliding layers cannot run without
        config.get_text_config().sliding_window = 2**30
    # Before any conversion for pooling, and whichever of vLLM's classes serves it.
    architecture = next(iter(getattr(config, "architectures", None) or model.architectures), None)
    return read_reference(config, architecture, model.trust_remote_code, model.max_model_len)


def _as_deployed(model: ModelConfig, layer: ReferenceLayer) -> ReferenceLayer:
    mask = layer.spec.mask
    if mask.spans and _takes_images(model):
        mask = replace(mask, longest_span=getattr(model.hf_config, "mm_tokens_per_image", 0))
    elif mask.spans:
        mask = replace(mask, spans=False, clamp_spans=False)
    if mask.bidirectional_prompt and model.runner_type == "pooling":  # all of a sequence is its prompt
        mask = replace(mask, direction=Direction.BIDIRECTIONAL, bidirectional_prompt=False, clamp_spans=False)
    return as_we_follow(model.hf_text_config, layer.with_mask(mask), not model.using_transformers_backend())


def _takes_images(model: ModelConfig) -> bool:
    media = model.multimodal_config
    if model.is_mm_prefix_lm:
        return True
    return media is not None and media.get_limit_per_prompt("image") > 0
