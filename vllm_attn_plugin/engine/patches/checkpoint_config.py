"""The checkpoint's configuration is kept as it was before vLLM's hook for the model."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine.reference import keep_checkpoint_config
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _run_hook(hook: Callable[[Any], None], model: Any) -> None:
    keep_checkpoint_config(model)
    hook(model)


def _edit(module: ModuleType) -> None:
    wrap(member(module, "ModelConfig"), "_try_verify_and_update_model_config", _run_hook)


PATCH = Patch(
    "checkpoint_config",
    purpose="A model's reference is read under the checkpoint's own configuration, with `hf_overrides`",
    reason="vLLM's hooks add fields for its own use, and some of those change what transformers does",
    scope="Every platform",
    exit="Once vLLM's hooks leave the checkpoint's configuration alone",
    edits={"vllm.config.model": _edit},
    skippable=False,
)
