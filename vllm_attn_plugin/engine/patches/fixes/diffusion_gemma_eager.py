"""DiffusionGemma: the sampler's functions run eagerly off CUDA."""

from collections.abc import Callable
from types import ModuleType

from vllm.platforms import current_platform

from vllm_attn_plugin.patching.patch import Patch

MODULE = "vllm.model_executor.models.diffusion_gemma"
MODEL_TYPES = ("diffusion_gemma",)


def _eager_forms(module: ModuleType) -> dict[str, Callable]:
    return {
        name: function._torchdynamo_orig_callable
        for name, function in vars(module).items()
        if "_torchdynamo_orig_callable" in getattr(function, "__dict__", ())
        and function.__module__ == module.__name__
    }


def _needed(module: ModuleType) -> bool:
    return not current_platform.is_cuda_alike() and bool(_eager_forms(module))


def _edit(module: ModuleType) -> None:
    vars(module).update(_eager_forms(module))


PATCH = Patch(
    "diffusion_gemma_eager",
    purpose="DiffusionGemma's sampler runs eagerly off CUDA",
    reason="The model compiles its sampler's functions whatever the compilation mode, and on XPU the "
    "compiler fails on them",
    scope="Off CUDA and ROCm, where the model's module has compiled functions (vLLM 0.30 to 0.34)",
    exit="Once support for vLLM 0.34 is dropped",
    edits={MODULE: _edit},
    needed=_needed,
    model_types=MODEL_TYPES,
)
