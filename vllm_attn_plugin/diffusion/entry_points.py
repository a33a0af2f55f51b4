"""What vllm-omni calls in every process. Importing this module imports neither vllm-omni nor torch."""

from vllm_attn_plugin import settings


def register() -> None:
    """`vllm_omni.general_plugins`. Errors raised here stop start-up, so bad settings are raised here."""
    settings.validate()
    if settings.backend() == settings.OFF:
        return

    from vllm_attn_plugin.diffusion import choice

    choice.attach()
