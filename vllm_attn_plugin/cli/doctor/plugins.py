"""Whether vLLM would load the plugin at all, judged from package metadata and the environment."""

import os
from collections.abc import Iterator
from importlib.metadata import entry_points

from vllm_attn_plugin.settings import PLUGIN_NAME

GROUPS = ("vllm.general_plugins", "vllm.platform_plugins")


def other_platform_plugins() -> list[str]:
    return sorted(entry_points(group="vllm.platform_plugins").names - {PLUGIN_NAME})


def obstacles() -> Iterator[str]:
    if not all(PLUGIN_NAME in entry_points(group=group).names for group in GROUPS):
        yield "vllm-attn-plugin is not installed in this environment, so vLLM cannot find it."
    # As vLLM reads it: no trimming, and an empty value allows nothing.
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None and PLUGIN_NAME not in allowed.split(","):
        yield (
            f"VLLM_PLUGINS={allowed!r} shuts the plugin out, so vLLM would ignore its settings. "
            f"Add {PLUGIN_NAME} to that list, with a comma and no space."
        )
