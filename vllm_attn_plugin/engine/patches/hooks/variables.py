"""vLLM knows our environment variables."""

import os
from functools import partial
from types import ModuleType

from vllm_attn_plugin import settings
from vllm_attn_plugin.patching.patch import Patch


def _edit(envs: ModuleType) -> None:
    for variable in settings.VARIABLES:
        envs.environment_variables.setdefault(variable, partial(os.environ.get, variable))


PATCH = Patch(
    "variables",
    purpose="vLLM knows the plugin's variables",
    reason="vLLM treats each of the plugin's variables as a misspelling of one of its own",
    scope="Every platform, even when the plugin is off",
    exit="Once plugins can declare variables",
    edits={"vllm.envs": _edit},
    skippable=False,
)
