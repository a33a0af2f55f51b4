"""Reads a model's reference, and adjusts the reading to this deployment."""

from dataclasses import replace
from typing import Any

from vllm.config import ModelConfig

from vllm_attn_plugin.models import stated_rules
from vllm_attn_plugin.models.checkpoint import Checkpoint, Task
from vllm_attn_plugin.models.disputes import as_we_follow
from vllm_attn_plugin.models.reader import read_reference
from vllm_attn_plugin.models.reading import Reading, ReferenceLayer
from vllm_attn_plugin.models.spec import Direction


def checkpoint_of(model: ModelConfig) -> Checkpoint:
    task: Task = "generate"
    if model.runner_type == "pooling":
        classifies = model.convert_type == "classify" or (model.architecture or "").endswith("Classification")
        task = "classify" if classifies else "embed"
    checkpoint = Checkpoint(
        model.model,
        task,
        model.hf_overrides,
        model.trust_remote_code,
        model.revision,
        model.code_revision,
        model.hf_token,
        engine_config=model.hf_config,
    )
    if model.hf_config_path in (None, model.model):
        return checkpoint
    revision = getattr(model, "_hf_config_revision", None) or model.revision
    return replace(
        checkpoint, config_source=replace(checkpoint, name=model.hf_config_path, revision=revision)
    )


def is_sparse(model: ModelConfig) -> bool:
    """Whether this is Unlimited-OCR-2, whose dense layers select keys from a stock backend's metadata."""
    return getattr(model.hf_text_config, "unlimited_ocr2", False)


def has_dense_layers(model: ModelConfig) -> bool:
    return not (model.use_mla or model.is_attention_free or is_sparse(model))


def read_model(model: ModelConfig) -> Reading:
    """What the model asks of each layer, or why that cannot be known. It takes about a second."""
    if not (has_dense_layers(model) or model.use_mla):
        return Reading(problem="it has no dense or latent attention layer")
    if model.runner_type == "draft":
        return Reading(problem="it only drafts")
    if model.is_diffusion or model.rswa_window is not None:
        return Reading(
            problem="its rule changes from step to step, which one run of its reference cannot show"
        )
    if model.hf_config.model_type == stated_rules.MODEL_TYPE:
        return stated_rules.stated_reading(model.hf_config)
    checkpoint = checkpoint_of(model)
    reading = read_reference(checkpoint, model.max_model_len)
    # vLLM may have found the checkpoint bidirectional by a field that transformers does not read.
    made_bidirectional = getattr(model.hf_text_config, "is_causal", True) is False
    if made_bidirectional and any(mask.direction is Direction.CAUSAL for mask in reading.masks):
        reading = read_reference(checkpoint, model.max_model_len, bidirectional=True)
    reading = reading.renumbered(getattr(model.hf_text_config, "num_hidden_layers", None))
    return replace(reading, layers=tuple(_as_deployed(model, layer) for layer in reading.layers))


def _as_deployed(model: ModelConfig, layer: ReferenceLayer) -> ReferenceLayer:
    mask = layer.spec.mask
    if model.use_mla and layer.positions and layer.positions.plain_magnitude:
        # Its keys are copied together, which loses track of a factor. Unrotated channels show it.
        layer = replace(layer, input_scale=layer.positions.plain_magnitude)
    if mask.spans and takes_images(model):
        mask = replace(mask, longest_span=getattr(model.hf_config, "mm_tokens_per_image", 0))
    elif mask.spans:
        mask = replace(mask, spans=False, clamp_spans=False)
    # All of a pooled sequence is its prompt.
    if model.runner_type == "pooling" and (mask.bidirectional_prompt or layer.flagged_bidirectional):
        mask = replace(mask, direction=Direction.BIDIRECTIONAL, bidirectional_prompt=False, clamp_spans=False)
        layer = replace(layer, flagged_bidirectional=False)
    scales_queries = layer.positions is not None and layer.positions.query_scaling is not None
    if scales_queries and not all(stated_query_scaling(model).values()):
        layer = replace(layer, positions=layer.positions and replace(layer.positions, query_scaling=None))
    return as_we_follow(model.hf_text_config, layer.with_mask(mask), not model.using_transformers_backend())


def stated_query_scaling(model: ModelConfig) -> dict[str, Any]:
    """Llama 4's switch for it, if the generation config has one. Only vLLM's own model code reads that."""
    if model.using_transformers_backend():
        return {}
    stated = model.try_get_generation_config() | model.override_generation_config
    return {name: value for name, value in stated.items() if name == "attn_temperature_tuning"}


def takes_images(model: ModelConfig) -> bool:
    """Whether a request can hold an image or a video, or embeddings of one."""
    if (media := model.multimodal_config) is None:
        return False
    if media.get_limit_per_prompt("image") or media.enable_mm_embeds:
        return True
    # vLLM reports a limit even for a modality that the model lacks, so ask the model too.
    return bool(model.is_mm_prefix_lm and media.get_limit_per_prompt("video") and _knows_video(model))


def _knows_video(model: ModelConfig) -> bool:
    from vllm.model_executor.model_loader import get_model_cls

    try:
        get_model_cls(model).get_placeholder_str("video", 0)
    except ValueError:
        return False
    return True
