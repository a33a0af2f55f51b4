"""The differences between vLLM 0.30 and 0.35, told apart by what the engine offers.

Version strings decide nothing: builds from source carry meaningless ones. This module imports no vLLM
at its top, so it can still describe an engine that lacks what the rest of the plugin imports.
"""

import inspect
from collections.abc import Callable, Iterable
from copy import copy
from importlib import metadata
from pkgutil import resolve_name
from typing import Any

from vllm_attn_plugin import settings

ENGINE_API = (
    "vllm.config:ModelConfig.is_diffusion",
    "vllm.config:ModelConfig.is_mm_prefix_lm",
    "vllm.config:ModelConfig.rswa_window",
    "vllm.config:VllmConfig.try_verify_and_update_config",
    "vllm.config.model_arch:ModelArchitectureConfig.per_layer_overrides",
    "vllm.v1.attention.backend:AttentionBackend.supported_kv_cache_layouts",
    "vllm.v1.attention.backend:CommonAttentionMetadata.mm_req_doc_ranges",
    "vllm.v1.attention.backend:CommonAttentionMetadata.rswa_prefix_lens",
    "vllm.v1.attention.backend:CommonAttentionMetadata.seq_lens_cpu_upper_bound",
    "vllm.v1.attention.backends.registry:AttentionBackendEnum",
    "vllm.v1.attention.selector:_cached_get_attn_backend",
)
CPU_RUNNER_API = ("vllm.platforms.interface:Platform.uses_standalone_cpu_model_runner",)
_PACKAGES = ("torch", "vllm-attn-plugin", "vllm-ascend", "torch-npu", "vllm-xpu-kernels", "vllm-omni")


class UnsupportedEngineError(RuntimeError):
    """The installed vLLM lacks something that the plugin needs."""


def unsupported_engine(api: Iterable[str] = ENGINE_API, purpose: str = "run") -> str | None:
    """What to tell the user if the engine lacks part of `api`, or else None."""
    if not (missing := [gap for gap in map(_gap, api) if gap]):
        return None
    return (
        f"vllm-attn-plugin cannot {purpose} with this vLLM, which lacks {', '.join(missing)}. "
        f"Installed: {_installed_versions()}. Tested: vllm 0.35.0 with torch 2.14 and, except for the CPU "
        f"platform, vllm 0.30.0 with torch 2.13. Install one of those, or set "
        f"{settings.BACKEND_VARIABLE}=off."
    )


def _gap(path: str) -> str | None:
    try:
        resolve_name(path)
    except (ImportError, AttributeError) as cause:
        return path.replace(":", ".") + (f" ({cause})" if isinstance(cause, ImportError) else "")
    return None


def _installed_versions() -> str:
    import vllm

    found = [
        f"{name} {package.version}" for name in _PACKAGES for package in metadata.distributions(name=name)
    ]
    return ", ".join(dict.fromkeys([f"vllm {vllm.__version__}", *found]))


def kv_shape(model_config: Any, layer: int) -> tuple[int, int]:
    """A layer's number of KV heads, and their size."""
    shapes, text = model_config.model_arch_config, model_config.hf_text_config
    heads, size = shapes[layer].total_num_kv_heads, shapes[layer].head_size
    # 0.30 builds DiffusionGemma's full layers with their own shape, but lists no override for them.
    overlooked = text.model_type == "diffusion_gemma_text" and not shapes.per_layer_overrides
    if overlooked and text.layer_types[layer] == "full_attention":
        heads = getattr(text, "num_global_key_value_heads", None) or heads
        size = getattr(text, "global_head_dim", None) or size
    return heads, size


def largest_inputs(processor: Any, model_config: Any, counts: dict[str, int]) -> Any:
    """A processed prompt with `counts` items of each modality, at their largest."""
    from vllm.multimodal import MULTIMODAL_REGISTRY

    if hasattr(processor, "get_dummy_mm_inputs"):
        return processor.get_dummy_mm_inputs(counts)
    return MULTIMODAL_REGISTRY.get_dummy_mm_inputs(model_config, mm_counts=counts, processor=processor)


def cache_hit_up_to(lookup: Callable[..., tuple], request: Any, limit: int) -> tuple:
    """`lookup`, a cache manager's `get_computed_blocks`, held to the first `limit` tokens."""
    if "max_cache_hit_length" in inspect.signature(lookup).parameters:
        return lookup(request, max_cache_hit_length=limit)
    shortened = copy(request)  # a hit stops one token short of the request's end
    shortened._all_token_ids = request._all_token_ids[: limit + 1]
    return lookup(shortened)
