"""Inputs that exercise a model's rules, in the forms that vLLM and transformers each take."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from vllm_attn_plugin.engine.audit.deployed_reading import checkpoint_of
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.visibility.features import Feature

SHORT, LONG = 24, 300
# Beyond this, the reference's dense scores take too long on a CPU.
MOST_TOKENS = 4608
ANSWER_TOKENS = 8


@dataclass(frozen=True)
class Input:
    topic: str
    prompt: dict[str, Any]
    media: dict[str, torch.Tensor] = field(default_factory=dict)  # for transformers, beside the tokens


def inputs_for(config: Any, tokenizer: Any) -> Iterator[Input]:
    model, kinds = config.model_config, forecast_of(config).kinds
    if model.is_encoder_decoder:
        yield _audio(model)
        return
    room = min(model.max_model_len, MOST_TOKENS) - ANSWER_TOKENS
    windows = {
        kind.spec.mask.window for kind in kinds if kind.spec.mask.window and kind.spec.mask.window < room
    }
    longest = min(max([LONG, *(window + LONG for window in windows)]), room)
    ordinary = np.setdiff1d(np.arange(min(model.get_vocab_size(), 20_000)), tokenizer.all_special_ids)
    tokens = np.random.default_rng(0).choice(ordinary, longest).tolist()
    beyond = f", beyond the window of {max(windows)}" if windows else ""
    yield Input("a short prompt", {"prompt_token_ids": tokens[:SHORT]})
    yield Input(f"a long prompt{beyond}", {"prompt_token_ids": tokens})
    if config.cache_config.enable_prefix_caching and model.runner_type == "generate":
        yield Input("a cached prefix", {"prompt_token_ids": tokens[:-SHORT] + tokens[:SHORT]})
    if any(Feature.SPANS in kind.spec.features for kind in kinds) and model.runner_type == "generate":
        yield _image(model)


def _processor(model: Any) -> Any:
    from transformers import AutoProcessor

    options = checkpoint_of(model).hub_options
    return AutoProcessor.from_pretrained(model.model, trust_remote_code=model.trust_remote_code, **options)


def _image(model: Any) -> Input:
    from PIL import Image
    from vllm.model_executor.model_loader import get_model_cls

    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8))
    text = f"Look: {get_model_cls(model).get_placeholder_str('image', 0) or ''} What is this?"
    media = dict(_processor(model)(text=text, images=[image], return_tensors="pt"))
    return Input("an image span", {"prompt": text, "multi_modal_data": {"image": [image]}}, media)


def _audio(model: Any) -> Input:
    extractor = _processor(model).feature_extractor
    rate = extractor.sampling_rate
    clip = np.sin(np.linspace(0, 100, 3 * rate, dtype=np.float32) ** 2)  # a rising tone
    prompt = {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (clip, rate)}},
        "decoder_prompt": {"prompt_token_ids": [model.hf_config.decoder_start_token_id]},
    }
    return Input("cross attention", prompt, dict(extractor(clip, sampling_rate=rate, return_tensors="pt")))
