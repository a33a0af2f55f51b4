"""The requests that `verify` sends: its own, which exercise a model's rules, and the user's."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vllm_attn_plugin.cli.output import UsageError
from vllm_attn_plugin.cli.verify.media import placeholder, processor_of

SHORT, LONG = 24, 300
MOST_TOKENS = 4608  # for a whole model's answers. Beyond this, the reference takes too long on a CPU
ANSWER_TOKENS = 8
_CHAT_OPTIONS = (
    "add_generation_prompt",
    "continue_final_message",
    "tools",
    "chat_template",
    "chat_template_kwargs",
)
_PAIRS = (
    ("text_1", "text_2"),
    ("queries", "documents"),
    ("query", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
)


@dataclass(frozen=True)
class Input:
    topic: str
    prompt: Any  # as vLLM's `LLM` takes it: a prompt, a conversation, or a pair to score
    call: Literal["prompt", "chat", "score"] = "prompt"
    options: dict[str, Any] = field(default_factory=dict)  # for that call
    media: dict[str, list] = field(default_factory=dict)  # by modality
    answer_tokens: int = ANSWER_TOKENS
    in_chunks: bool = False  # prefill it in several steps, however small it is
    follows: bool = False  # it shares a prefix with the input before it
    is_users: bool = False

    def under(self, serving: Any) -> "Input":
        """This input, with the chat template that a server's flags would give it."""
        if self.call != "chat":
            return self
        template = getattr(serving, "chat_template", None)
        path = Path(template) if template and len(template) < 256 else None
        flagged = {
            "chat_template": path.read_text() if path and path.is_file() else template,
            "chat_template_content_format": getattr(serving, "chat_template_content_format", None),
            "chat_template_kwargs": (getattr(serving, "default_chat_template_kwargs", None) or {})
            | self.options.get("chat_template_kwargs", {}),
        }
        stated = {name: value for name, value in flagged.items() if value}
        return replace(
            self,
            options=stated
            | {name: value for name, value in self.options.items() if name != "chat_template_kwargs"},
        )


def own_inputs(config: Any, tokenizer: Any) -> Iterator[Input]:
    from vllm_attn_plugin.engine.state import forecast_of

    model, masks = config.model_config, [kind.spec.mask for kind in forecast_of(config).kinds]
    generates = model.runner_type == "generate"
    longest = model.max_model_len - ANSWER_TOKENS * generates
    ordinary = np.setdiff1d(np.arange(min(model.get_vocab_size(), 20_000)), _special_ids(model, tokenizer))
    tokens = np.random.default_rng(0).choice(ordinary, longest).tolist()
    if model.is_encoder_decoder:
        start = [model.hf_config.decoder_start_token_id]
        yield _audio(model, "cross attention", start)
        yield _audio(model, "the longest sequence", start + tokens[1:])
        return
    room = min(longest, MOST_TOKENS - ANSWER_TOKENS)
    windows = [size for mask in masks if (size := mask.window or mask.chunk) and size < room]
    # A prefix is cached in whole blocks, and a hybrid model's are large.
    length = min(
        max(LONG, *(window + LONG for window in windows), 2 * config.cache_config.block_size + 2 * SHORT),
        room,
    )
    beyond = f", beyond the window of {max(windows)}" if windows else ""
    yield Input("a short prompt", {"prompt_token_ids": tokens[: min(SHORT, length)]})
    yield Input(f"a long prompt{beyond}", {"prompt_token_ids": tokens[:length]}, in_chunks=True)
    if config.cache_config.enable_prefix_caching and generates and length > config.cache_config.block_size:
        # It holds all of that prompt: windowed and recurrent layers keep only what lies at a prompt's end.
        continued = (tokens[:length] + tokens[:SHORT])[:room]
        yield Input("a cached prefix", {"prompt_token_ids": continued}, follows=True)
    if longest > length:
        yield Input("the longest sequence", {"prompt_token_ids": tokens})
    if (
        not generates
        and tokenizer
        and model.score_type == "cross-encoder"
        and model.hf_config.num_labels == 1
    ):
        yield Input("a pair", ("What is this?", "This is a passage to score."), "score")


def media_inputs(config: Any, modalities: set[str]) -> Iterator[tuple[str, Any]]:
    """For each modality that requests may hold, its topic and a function that makes its input."""
    from vllm_attn_plugin.engine.state import forecast_of

    model, has_spans = config.model_config, any(spec.mask.spans for spec in forecast_of(config).specs)
    if "image" in modalities:
        topic = "an image span" if has_spans else "an image"
        yield topic, partial(_with_media, model, topic, "image", _image())
    if "audio" in modalities and not model.is_encoder_decoder:
        yield "audio", lambda: _with_media(model, "audio", "audio", _clip(model))


def users_inputs(paths: list[str]) -> Iterator[Input]:
    """The inputs in request bodies of vLLM's HTTP API.

    Their sampling options are not used: answers are greedy.
    """
    for number, path in enumerate(paths, 1):
        try:
            body = json.loads(Path(path).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            cause = (
                getattr(error, "strerror", None)
                or f"it is not JSON ({getattr(error, 'msg', 'bad encoding')})"
            )
            raise UsageError(f"--request {path!r} cannot be read: {cause}.") from error
        found = list(_in_body(body)) if isinstance(body, dict) else []
        if not found:
            raise UsageError(
                f"--request {path!r} must hold the JSON body of a chat, completion, embedding or score "
                "request, "
                "with `messages`, `prompt`, `input`, or `queries` and `documents`."
            )
        for part, (prompt, call, options) in enumerate(found, 1):
            topic = f"request {number}" + f", part {part}" * (len(found) > 1)
            wanted = body.get("max_completion_tokens") or body.get("max_tokens")
            tokens = min(wanted, 256) if isinstance(wanted, int) and wanted > 0 else ANSWER_TOKENS
            yield Input(topic, prompt, call, options, answer_tokens=tokens, is_users=True)


def _in_body(body: dict[str, Any]) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    tokenising = {
        name: body[name]
        for name in ("add_special_tokens", "truncate_prompt_tokens")
        if body.get(name) is not None
    }
    options = {"tokenization_kwargs": tokenising} if tokenising else {}
    if isinstance(body.get("messages"), list) and body["messages"]:
        stated = (*_CHAT_OPTIONS, "mm_processor_kwargs")
        yield (
            body["messages"],
            "chat",
            options | {name: body[name] for name in stated if body.get(name) is not None},
        )
    elif pair := next((pair for pair in _PAIRS if all(body.get(name) for name in pair)), None):
        queries, documents = (_listed(body[name]) for name in pair)
        for each in zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=False):
            yield each, "score", options
    elif isinstance(given := body.get("prompt") or body.get("input"), str | list):
        for each in _listed(given):
            yield {"prompt" if isinstance(each, str) else "prompt_token_ids": each}, "prompt", options


def _listed(given: Any) -> list:
    return given if isinstance(given, list) and not isinstance(given[0], int) else [given]


def _special_ids(model: Any, tokenizer: Any) -> list[int]:
    """The tokens that stand for an image, or that end a sequence, would change what the reference does."""
    configs = (vars(model.hf_config), vars(model.hf_text_config))
    stated = (
        value
        for fields in configs
        for name, value in fields.items()
        if name.endswith(("_token_id", "_token_index"))
    )
    return [*getattr(tokenizer, "all_special_ids", ()), *(each for each in stated if isinstance(each, int))]


def _image() -> Any:
    from PIL import Image

    return Image.fromarray(np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8))


def _clip(model: Any) -> tuple[np.ndarray, int]:
    rate = processor_of(model).feature_extractor.sampling_rate
    return np.sin(np.linspace(0, 100, 3 * rate, dtype=np.float32) ** 2), rate  # a rising tone


def _with_media(model: Any, topic: str, modality: str, item: Any) -> Input:
    text = f"Look: {placeholder(model, modality)} What is this?"
    return Input(topic, {"prompt": text, "multi_modal_data": {modality: [item]}}, media={modality: [item]})


def _audio(model: Any, topic: str, tokens: list[int]) -> Input:
    clip = _clip(model)
    prompt = {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": clip}},
        "decoder_prompt": {"prompt_token_ids": tokens},
    }
    return Input(topic, prompt, media={"audio": [clip]})
