"""A request's images and audio, in the form that the reference takes."""

from typing import Any

import torch

_TYPES = ("token_type_ids", "mm_token_type_ids")


def processor_of(model: Any) -> Any:
    from transformers import AutoProcessor

    from vllm_attn_plugin.engine.audit.deployed_reading import checkpoint_of

    options = checkpoint_of(model).hub_options
    return AutoProcessor.from_pretrained(model.model, trust_remote_code=model.trust_remote_code, **options)


def placeholder(model: Any, modality: str) -> str:
    from vllm.model_executor.model_loader import get_model_cls

    processor = processor_of(model)
    name = type(processor).__name__
    if model.using_transformers_backend() or name.startswith("Gemma4"):
        return str(getattr(processor, "boi_token" if "Gemma3" in name else f"{modality}_token"))
    return get_model_cls(model).get_placeholder_str(modality, 0) or ""


def modalities(llm: Any) -> set[str]:
    """Those that the model takes and the deployment allows."""
    if (processor := getattr(llm.renderer, "mm_processor", None)) is None:
        return set()
    return {modality for modality, limit in processor.info.allowed_mm_limits.items() if limit}


def in_conversation(model: Any, messages: list) -> dict[str, list]:
    from vllm.renderers.hf import parse_chat_messages

    media = parse_chat_messages(messages, model, content_format="openai")[1] or {}
    return {modality: [getattr(item, "media", item) for item in items] for modality, items in media.items()}


def reference_inputs(
    model: Any, media: dict[str, list], tokens: list[int], options: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """What transformers' processor makes of `media`, with token types for the engine's `tokens`."""
    processor, options = processor_of(model), (model.mm_processor_kwargs or {}) | options
    clips = [clip for clip, _ in media.get("audio", ())]
    audio = {"sampling_rate": media["audio"][0][1]} if clips else {}
    if model.is_encoder_decoder:
        return dict(processor.feature_extractor(clips, return_tensors="pt", **audio))
    given = {"images": media.get("image"), "audio": clips}
    text = " ".join(placeholder(model, modality) for modality, items in media.items() for _ in items)
    inputs = dict(
        processor(
            text=text,
            return_tensors="pt",
            **{name: items for name, items in given.items() if items},
            **audio,
            **options,
        )
    )
    own = inputs.pop("input_ids")[0].tolist()
    for name in inputs.keys() & _TYPES:
        types = dict(zip(own, inputs[name][0].tolist(), strict=True))
        inputs[name] = torch.tensor([[types.get(token, 0) for token in tokens]])
    return {name: each for name, each in inputs.items() if name not in ("attention_mask", "labels")}
