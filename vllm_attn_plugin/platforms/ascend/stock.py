"""Where vllm-ascend's own attention is wrong for a model, and what only it can do."""

from collections.abc import Iterator
from importlib import resources

import torch
from vllm import envs
from vllm.config import VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.model_rules import layer_kinds
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.kernels.ascend.limits import suits_inference
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.visibility.features import Feature

ACCEPT_STOCK = f"set {settings.BACKEND_VARIABLE}=off to accept vllm-ascend's attention"

_FLOAT_CACHE_DTYPES = ("auto", "float16", "bfloat16")
# vllm-ascend builds these around sparse attention of its own, and picks their dense layers' backend to match.
_OWN_ARCHITECTURES = ("HYV4Flash", "MiniMaxM3Sparse", "Qwen4Exp", "Step5")
_IGNORED = (Feature.SPANS, Feature.SOFTCAP, Feature.ALIBI, Feature.PREFIX)
_IGNORED_IN_ENCODERS = (Feature.WINDOW, Feature.SINKS)
_SPECIAL_HEAD_SIZE = 512  # beyond the inference operator, but vllm-ascend has another route for it


def shortcoming(config: VllmConfig) -> str | None:
    """How the stock backend fails this model, or None if it serves it well."""
    specs = [kind.spec for kind in layer_kinds(config)]
    if not specs or (config.model_config.architecture or "").startswith(_OWN_ARCHITECTURES):
        return None
    for feature in _IGNORED:
        if any(feature in spec.features for spec in specs):
            return f"vllm-ascend ignores {feature.value}"
    return next((reason for spec in specs for reason in _layer_shortcomings(config, spec)), None)


def _layer_shortcomings(config: VllmConfig, spec: LayerSpec) -> Iterator[str]:
    model, window = config.model_config, spec.mask.window
    # A window as long as the longest sequence hides nothing.
    features = spec.features if window and window < model.max_model_len else spec.features - {Feature.WINDOW}
    if not spec.cached:
        for feature in _IGNORED_IN_ENCODERS:
            if feature in features:
                yield f"vllm-ascend ignores {feature.value} in an encoder"
        if model.is_hybrid and not _knows_hybrid_encoders():
            yield "this vllm-ascend runs a hybrid model's bidirectional layers as causal"
        return
    if Feature.WINDOW in features and not model.is_diffusion:
        yield "vllm-ascend lets a causal window see too many keys"
    layer = spec.shape(KERNEL, torch.device("cpu"))
    if layer.dtype == torch.float32:
        yield "vllm-ascend's operator for cached keys takes no float32"
    elif not suits_inference(layer) and layer.head_size != _SPECIAL_HEAD_SIZE:
        heads = f"{layer.num_heads} heads of size {layer.head_size}"
        yield f"vllm-ascend's operator for cached keys does not take {heads}"


def _knows_hybrid_encoders() -> bool:
    # Importing the module would need a worker's device.
    return resources.files("vllm_ascend").joinpath("worker/v2/model_states/hybrid_encoder.py").is_file()


def stock_only_options(config: VllmConfig) -> Iterator[str]:
    """Each option in use that works only with the stock backend. Context parallelism is listed apart."""
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    training = extra.get("rl_config", {})
    cache_dtype = config.cache_config.cache_dtype
    used = {
        "speculative decoding": config.speculative_config is not None,
        f"kv_cache_dtype={cache_dtype}": cache_dtype not in _FLOAT_CACHE_DTYPES,
        "VLLM_BATCH_INVARIANT": getattr(envs, "VLLM_BATCH_INVARIANT", False),
        "xlite_graph_config": extra.get("xlite_graph_config", {}).get("enabled"),
        "enable_training_consistency": training.get("enabled")
        and training.get("enable_training_consistency"),
    }
    return (option for option, is_used in used.items() if is_used)


def context_parallel_options(config: VllmConfig) -> Iterator[str]:
    for setting in ("prefill_context_parallel_size", "decode_context_parallel_size"):
        if (size := getattr(config.parallel_config, setting)) > 1:
            yield f"{setting}={size}"


def is_310p() -> bool:
    """Each build of vllm-ascend is for one chip, so this needs no device."""
    from vllm_ascend import _build_info

    return (
        "310P" in getattr(_build_info, "__device_type__", getattr(_build_info, "__soc_version__", "")).upper()
    )
