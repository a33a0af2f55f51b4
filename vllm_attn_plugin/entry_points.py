"""What vLLM and vllm-omni call in every process. Importing this module imports neither, nor torch."""

from vllm_attn_plugin import settings
from vllm_attn_plugin.patching.registry import install, patches_in

ENGINE_PATCHES = "vllm_attn_plugin.engine.patches"
ASCEND_PATCHES = "vllm_attn_plugin.platforms.ascend.patches"
XPU_PATCHES = "vllm_attn_plugin.platforms.xpu.patches"
CPU_PATCHES = "vllm_attn_plugin.platforms.cpu.patches"
DIFFUSION_PATCHES = "vllm_attn_plugin.diffusion.patches"
PATCH_PACKAGES = (ENGINE_PATCHES, ASCEND_PATCHES, XPU_PATCHES, CPU_PATCHES, DIFFUSION_PATCHES)


def register() -> None:
    """`vllm.general_plugins`. Errors raised here stop start-up, so bad settings are raised here."""
    from vllm_attn_plugin.engine import compat
    from vllm_attn_plugin.engine.patches import variables

    settings.validate()
    install(variables.PATCH)
    if settings.backend() == settings.OFF:
        return
    if problem := compat.unsupported_engine():
        raise compat.UnsupportedEngineError(problem)

    from vllm_attn_plugin.engine.policy import current_policy

    install(*patches_in(ENGINE_PATCHES))
    current_policy().install_patches()


def detect_platform() -> str | None:
    """`vllm.platform_plugins`. vLLM swallows errors raised here, so bad settings are left to `register`."""
    from vllm_attn_plugin.platforms.detection import platform_to_activate

    try:
        backend = settings.backend()
    except ValueError:
        backend = settings.AUTO
    return None if backend == settings.OFF else platform_to_activate(backend)


def register_diffusion() -> None:
    """`vllm_omni.general_plugins`, which raises errors as vLLM does."""
    settings.validate()
    if settings.backend() != settings.OFF:
        install(*patches_in(DIFFUSION_PATCHES))
