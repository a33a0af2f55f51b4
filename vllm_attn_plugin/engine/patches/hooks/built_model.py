"""The construction of a whole model passes through `lifecycle.build_model`."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine import lifecycle
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap


def _initialise(initialise: Callable[..., Any], vllm_config: Any, **kwargs: Any) -> Any:
    return lifecycle.build_model(vllm_config, partial(initialise, vllm_config, **kwargs))


def _edit(module: ModuleType) -> None:
    wrap(module, "initialize_model", _initialise, ["vllm_config"])


PATCH = Patch(
    "built_model",
    purpose="What the built model does with positions is compared with its reference, and mended",
    reason="vLLM and its vendors rotate some models wrongly, and a layer's constructor is told nothing "
    "of that",
    scope="Every platform",
    exit="Once plugins get a hook after a model's construction",
    # The loader may have imported the function by name before plugins were loaded.
    edits=dict.fromkeys(
        ["vllm.model_executor.model_loader.utils", "vllm.model_executor.model_loader.base_loader"], _edit
    ),
    skippable=False,
)
