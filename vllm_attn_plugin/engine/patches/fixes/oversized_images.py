"""A request is refused if one of its images or videos can never fit in a prefill chunk."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine.spans import chunk_problems
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _refuse_oversized(process: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.exceptions import VLLMValidationError

    request, config = process(processor, *args, **kwargs), processor.vllm_config
    if config.model_config.is_mm_prefix_lm:
        for item in request.mm_features or ():
            if problems := list(chunk_problems(config, item.modality, item.mm_position.length)):
                raise VLLMValidationError(" ".join(problems))
    return request


def _edit(module: ModuleType) -> None:
    wrap(member(module, "InputProcessor"), "process_inputs", _refuse_oversized)


PATCH = Patch(
    "oversized_images",
    purpose="A request whose image can never fit in a chunk is refused, not left waiting",
    reason="vLLM admits an image by its number of embeddings, but must schedule it whole, markers included, "
    "within the token budget and `long_prefill_token_threshold`. An image that passes the first test and not "
    "the second waits for ever. Start-up validation covers the usual image; a request can still bring a "
    "larger one",
    scope="Models with image spans, on every engine and platform",
    exit="Once the engine's input validation makes this check",
    edits={"vllm.v1.engine.input_processor": _edit},
)
