"""What the plugin needs from vLLM, and the differences between its releases that several modules meet.

Version strings decide nothing here: builds from source carry meaningless ones. This module imports no
vLLM at its top, so it can still describe an engine that lacks what the rest of the plugin imports.
"""

import inspect
from collections.abc import Callable, Iterable
from copy import copy
from importlib import metadata
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

from vllm_attn_plugin import settings

ENGINE_API = (
    "vllm.config:ModelConfig.is_mm_prefix_lm",
    "vllm.config:VllmConfig.try_verify_and_update_config",
    "vllm.config.model_arch:ModelArchitectureConfig",
    "vllm.v1.attention.backend:CommonAttentionMetadata.seq_lens_cpu_upper_bound",
    "vllm.v1.attention.backends.registry:AttentionBackendEnum",
    "vllm.v1.attention.selector:_cached_get_attn_backend",
)
# How vLLM's own allocator learns our cache's layout. vllm-ascend brings another allocator.
ALLOCATOR_API = ("vllm.v1.attention.backend:AttentionBackend.supported_kv_cache_layouts",)
CPU_RUNNER_API = ("vllm.platforms.interface:Platform.uses_standalone_cpu_model_runner",)
_PACKAGES = ("torch", "vllm-attn-plugin", "vllm-ascend", "torch-npu", "vllm-xpu-kernels", "vllm-omni")


class UnsupportedEngineError(RuntimeError):
    """The installed vLLM lacks something that the plugin needs."""


def unsupported_engine(api: Iterable[str], purpose: str = "run") -> str | None:
    """What to tell the user if the engine lacks part of `api`. None if it has it all."""
    if not (missing := [gap for gap in map(_gap, api) if gap]):
        return None
    return (
        f"vllm-attn-plugin cannot {purpose} with this vLLM, which lacks {', '.join(missing)}. "
        f"Installed: {_installed_versions()}. Tested: vllm 0.35.0 and 0.36.0; vllm 0.30.0, except on the "
        "CPU; and vllm 0.23.0 with vllm-ascend 0.23. "
        f"Install one of those, or set {settings.BACKEND_VARIABLE}=off."
    )


def require(api: Iterable[str], purpose: str = "run") -> None:
    if problem := unsupported_engine(api, purpose):
        raise UnsupportedEngineError(problem)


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


def layer_shapes(model_config: Any, layer: int) -> Any:
    """A layer's `ModelArchitectureConfig`. vLLM 0.23 has only the whole model's."""
    shapes = model_config.model_arch_config
    return shapes[layer] if hasattr(shapes, "per_layer_overrides") else shapes


def kv_shape(model_config: Any, layer: int) -> tuple[int, int]:
    """A layer's number of KV heads, and their size."""
    shapes, text = layer_shapes(model_config, layer), model_config.hf_text_config
    heads, size = shapes.total_num_kv_heads, shapes.head_size
    # Full layers have a shape of their own in Gemma 4, for which 0.23 lists no override, and in
    # DiffusionGemma, for which 0.30 lists none.
    listed = getattr(model_config.model_arch_config, "per_layer_overrides", None)
    if listed or not (global_size := getattr(text, "global_head_dim", None)):
        return heads, size
    if text.layer_types[layer] != "full_attention":
        return heads, text.head_dim
    own_heads = getattr(text, "attention_k_eq_v", True) and getattr(text, "num_global_key_value_heads", None)
    return own_heads or heads, global_size


def share_spans_with_text_model(model_config: Any) -> None:
    """Set `is_mm_prefix_lm` on the text model's configuration, from which vLLM 0.23 reads it afresh."""
    if not hasattr(model_config.hf_text_config, "is_mm_prefix_lm"):
        model_config.hf_text_config.is_mm_prefix_lm = True


def layers_opt_out_of_spans() -> bool:
    """Whether each layer has its own `use_mm_prefix`. Before vLLM 0.36 it is the whole model's."""
    from vllm.model_executor.layers.attention import Attention

    return "use_mm_prefix" in inspect.signature(Attention.__init__).parameters


def has_prompt_blocks(config: Any) -> bool:
    """Whether the full-attention layers get blocks of a prompt as spans, as in the slot-decision models.

    The only sign of that in the configuration is the scheduler that such a model's hook names.
    """
    return "prefix_lm_scheduler" in str(config.scheduler_config.scheduler_cls)


def flags_encoder_layers_causal() -> bool:
    """Whether a hybrid model's encoder layer can be a plain `Attention`, whose steps are flagged causal.

    0.23 has no such layers: the audit makes them `EncoderOnlyAttention`, which sets the flag itself.
    """
    from vllm.model_executor.layers.attention import Attention

    layer = SimpleNamespace(attn_type="encoder_only")
    try:
        Attention.get_kv_cache_spec(layer, SimpleNamespace(cache_config=SimpleNamespace(block_size=1)))
    except AssertionError:  # this release's `Attention` accepts only decoders
        return False
    except AttributeError:  # it got past that check, to an attribute that this stand-in lacks
        pass
    return True


def takes_scale_as_it_runs() -> bool:
    """Whether the Transformers backend builds layers with a default scale, and sets the real one per call."""
    base = resolve_name("vllm.model_executor.models.transformers.base")
    return hasattr(base, "vllm_flash_attention_forward")


def with_cross_bounds(common: Any) -> Any:
    """`common`, with the encoder's lengths as cross attention's bounds. vLLM 0.23 leaves the decoder's."""
    if common.seq_lens is not common.encoder_seq_lens:
        return common
    from vllm.v1.attention.backend import CommonAttentionMetadata

    if hasattr(CommonAttentionMetadata, "_seq_lens_cpu"):  # such releases put the encoder's lengths here
        common = copy(common)
        common.seq_lens_cpu_upper_bound = common._seq_lens_cpu
    return common


def largest_inputs(processor: Any, model_config: Any, counts: dict[str, int]) -> Any:
    """A processed prompt with `counts` items of each modality, at their largest."""
    from vllm.multimodal import MULTIMODAL_REGISTRY

    if hasattr(processor, "get_dummy_mm_inputs"):
        return processor.get_dummy_mm_inputs(counts)
    return MULTIMODAL_REGISTRY.get_dummy_mm_inputs(model_config, mm_counts=counts, processor=processor)


def cache_hit_up_to(lookup: Callable[..., tuple], request: Any, limit: int) -> tuple:
    """Call `lookup`, a cache manager's `get_computed_blocks`, for a hit of at most `limit` tokens."""
    if "max_cache_hit_length" in inspect.signature(lookup).parameters:
        return lookup(request, max_cache_hit_length=limit)
    shortened = copy(request)  # a hit stops one token short of the request's end
    shortened._all_token_ids = request._all_token_ids[: limit + 1]
    return lookup(shortened)
