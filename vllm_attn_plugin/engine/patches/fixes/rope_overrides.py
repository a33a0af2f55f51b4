"""An override of a model's rotation or length takes effect, wherever and however it is written."""

from collections.abc import Callable
from copy import deepcopy
from functools import reduce
from types import ModuleType
from typing import Any

from transformers import PreTrainedConfig

from vllm_attn_plugin.models.rope_overrides import split_overrides, whole_fields
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

_HELD = "_vllm_attn_plugin_rope_overrides"


def _hold_back(initialise: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Keep these overrides from vLLM, which would overwrite the checkpoint's block with them."""
    if isinstance(model.hf_overrides, dict):
        others, held = split_overrides(model.hf_overrides)
        if held:
            model.hf_overrides, vars(model)[_HELD] = others, held
    initialise(model, *args, **kwargs)


def _apply(summarise: Callable[..., Any], model: Any) -> Any:
    """Apply what was held back.

    vLLM first calls the wrapped method just after it has read the configuration.
    """
    if not (held := vars(model).pop(_HELD, None)):
        return summarise(model)
    text_path = _path_to(model.hf_text_config, model.hf_config) or ()
    if () in held and text_path:  # what stands at the top is meant for the language model
        held[text_path] = held.pop(()) | held.get(text_path, {})
    for path, stated in held.items():
        config = reduce(lambda part, name: getattr(part, name, None), path, model.hf_config)
        if not isinstance(config, PreTrainedConfig):
            form = reduce(lambda inner, name: f'{{"{name}": {inner}}}', reversed(text_path), "{...}")
            raise ValueError(
                f"--hf-overrides sets {', '.join(stated)} in {'.'.join(path)}, which would do nothing: this "
                f"model has no such configuration. Write it in this form: --hf-overrides '{form}'."
            )
        fields = whole_fields(config, stated)
        config.update(deepcopy(fields))
        # The reference is read under the same fields.
        model.hf_overrides = _with_fields(model.hf_overrides, path, fields)
    return summarise(model)


def _path_to(target: Any, config: Any) -> tuple[str, ...] | None:
    if config is target:
        return ()
    parts = ((name, part) for name, part in vars(config).items() if isinstance(part, PreTrainedConfig))
    return next(((name, *path) for name, part in parts if (path := _path_to(target, part)) is not None), None)


def _with_fields(overrides: dict[str, Any], path: tuple[str, ...], fields: dict[str, Any]) -> dict[str, Any]:
    return overrides | (
        {path[0]: _with_fields(overrides.get(path[0], {}), path[1:], fields)} if path else fields
    )


def _edit(module: ModuleType) -> None:
    wrap(member(module, "ModelConfig"), "__post_init__", _hold_back)
    wrap(module.ModelConfig, "get_model_arch_config", _apply)


PATCH = Patch(
    "rope_overrides",
    purpose="An override of the rotation or the length takes effect, or is refused with the form that works",
    reason="vLLM drops the checkpoint's theta under a new rope block, and ignores a `rope_theta` or a "
    "block that "
    "is not where the model reads it",
    scope="`--hf-overrides` given as JSON",
    exit="Once vLLM merges such overrides into the language model's `rope_parameters`",
    edits={"vllm.config.model": _edit},
)
