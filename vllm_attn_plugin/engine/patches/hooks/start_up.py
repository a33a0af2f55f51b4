"""vLLM's configuration passes through `lifecycle.configure`."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.lifecycle import configure
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _configure(run_model_hooks: Callable[[Any], None], config: Any) -> None:
    configure(config, run_model_hooks)


def _edit(module: ModuleType) -> None:
    if os.environ.get(settings.RETIRED_VARIABLE):
        logger.warning_once(settings.RETIRED_VARIABLE_ADVICE)
    wrap(member(module, "VllmConfig"), "try_verify_and_update_config", _configure)


PATCH = Patch(
    "start_up",
    purpose="The configuration is checked, and adjusted to the model's rule, before weights load",
    reason="vLLM lets only a platform check a configuration, and only after the model has forced a stock "
    "backend",
    scope="Every platform",
    exit="Once general plugins get a hook on the configuration",
    edits={"vllm.config.vllm": _edit},
    skippable=False,
)
