"""The entry points that vLLM and vllm-omni call in every process.

Importing this module imports neither of them, nor torch.
"""

from functools import cache

from vllm_attn_plugin import settings
from vllm_attn_plugin.patching.registry import install, patches_in

HOOKS = "vllm_attn_plugin.engine.patches.hooks"
FIXES = "vllm_attn_plugin.engine.patches.fixes"
ASCEND_PATCHES = "vllm_attn_plugin.platforms.ascend.patches"
XPU_PATCHES = "vllm_attn_plugin.platforms.xpu.patches"
CPU_PATCHES = "vllm_attn_plugin.platforms.cpu.patches"
DIFFUSION_PATCHES = "vllm_attn_plugin.diffusion.patches"
PATCH_PACKAGES = (
    HOOKS,
    FIXES,
    ASCEND_PATCHES,
    XPU_PATCHES,
    f"{XPU_PATCHES}.chosen",
    CPU_PATCHES,
    DIFFUSION_PATCHES,
)


def register() -> None:
    """Install the plugin's patches: the `vllm.general_plugins` entry point.

    An error raised here stops start-up, so this is where bad settings are reported.
    """
    from vllm_attn_plugin.engine import compat
    from vllm_attn_plugin.engine.patches.hooks import variables

    settings.validate()
    install(variables.PATCH)
    if settings.backend() == settings.OFF:
        return
    compat.require(compat.ENGINE_API)  # the imports below rely on this API

    from vllm_attn_plugin.engine.policy import set_host_policy
    from vllm_attn_plugin.platforms.detection import platform_name
    from vllm_attn_plugin.platforms.policies import POLICIES

    policy = POLICIES[platform_name()]()
    compat.require(policy.engine_api)
    set_host_policy(policy)
    _announce_skips()
    for package in (FIXES, HOOKS, *policy.patches):
        install(*patches_in(package))


def detect_platform() -> str | None:
    """The platform class that vLLM should use, or None: the `vllm.platform_plugins` entry point.

    vLLM swallows errors raised here, so bad settings are left to `register`.
    """
    from vllm_attn_plugin.platforms.detection import platform_to_activate

    try:
        backend = settings.backend()
    except ValueError:
        backend = settings.AUTO
    return None if backend == settings.OFF else platform_to_activate(backend)


def register_diffusion() -> None:
    """Install the vllm-omni patches: the `vllm_omni.general_plugins` entry point. Errors stop start-up."""
    settings.validate()
    if settings.backend() != settings.OFF:
        _announce_skips()
        install(*patches_in(DIFFUSION_PATCHES))


@cache
def skippable() -> dict[str, str]:
    """Each name that `VLLM_ATTN_PLUGIN_SKIP` accepts on any platform, and what goes wrong if skipped."""
    from vllm_attn_plugin.engine.refusals import REFUSALS
    from vllm_attn_plugin.models.comparison import MENDS
    from vllm_attn_plugin.platforms.policies import POLICIES

    patches = (patch for package in PATCH_PACKAGES for patch in patches_in(package) if patch.skippable)
    of_platforms = (each for policy in POLICIES.values() for each in policy.skippable.items())
    everything = {settings.ALL: "Layers are only compared with the model's reference"}
    return (
        everything | MENDS | REFUSALS | dict(of_platforms) | {patch.name: patch.reason for patch in patches}
    )


def validate_skips() -> None:
    """Raise `ValueError` for a name that cannot be skipped. This imports vLLM if any name is given."""
    if unknown := [name for name in settings.skipped() if name not in skippable()]:
        raise ValueError(
            f"{settings.SKIP_VARIABLE} names {', '.join(unknown)}, which cannot be skipped. "
            f"Use any of: {', '.join(sorted(skippable()))}."
        )


def _announce_skips() -> None:
    if not settings.skipped():
        return
    from vllm_attn_plugin.engine.log import logger

    validate_skips()
    for name in settings.skipped():
        logger.warning_once("vllm-attn-plugin: skipping %s. %s.", name, skippable()[name])
