"""What vLLM calls in every process. Importing this module imports neither vLLM nor torch."""

import os
from functools import partial

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine import compat

PLUGIN_NAME = "vllm_attn_plugin"


def register() -> None:
    """`vllm.general_plugins`. Errors raised here stop start-up, so bad settings are raised here."""
    from vllm import envs

    settings.validate()
    for variable in settings.VARIABLES:
        envs.environment_variables.setdefault(variable, partial(os.environ.get, variable))
    if settings.backend() == settings.OFF:
        return

    if problem := compat.unsupported_engine():
        raise compat.UnsupportedEngineError(problem)

    from vllm_attn_plugin.engine import hooks, names
    from vllm_attn_plugin.patches.registry import install_patches

    names.register_backends()
    install_patches()
    hooks.attach()


def detect_platform() -> str | None:
    """`vllm.platform_plugins`. vLLM swallows errors raised here, so bad settings are left to `register`."""
    from vllm_attn_plugin.engine.platforms.detection import platform_to_activate

    try:
        backend = settings.backend()
    except ValueError:
        backend = settings.AUTO
    return None if backend == settings.OFF else platform_to_activate(backend)
