"""Where vllm-ascend's own attention is wrong for a layer, and which patch mends it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from vllm import envs
from vllm.config import VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.compat import flags_encoder_layers_causal
from vllm_attn_plugin.kernels.ascend.contract import suits_inference
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.models.spec import Direction, LayerSpec
from vllm_attn_plugin.platforms.ascend import release
from vllm_attn_plugin.visibility.features import Feature

ACCEPT_STOCK = f"set {settings.BACKEND_VARIABLE}=off to accept vllm-ascend's attention"
# The names of the patches that mend vllm-ascend's backend in place.
CAUSAL_WINDOW, ENCODER_WINDOW, SPAN_STEPS = (
    "ascend_causal_window",
    "ascend_encoder_window",
    "ascend_span_steps",
)
IGNORES_SPANS = "vllm-ascend ignores spans"

_FLOAT_CACHE_DTYPES = ("auto", "float16", "bfloat16")
# vllm-ascend builds these models around sparse attention of its own, and picks their dense layers' backend to
# match.
_OWN_ARCHITECTURES = ("HYV4Flash", "MiniMaxM3Sparse", "Qwen4Exp", "Step5")
_IGNORED = (Feature.SOFTCAP, Feature.ALIBI, Feature.PREFIX)
_SPECIAL_HEAD_SIZE = 512  # too large for the inference operator, but vllm-ascend has another path for it
_SINK_HEAD_SIZES = (64, 128)


class StockFault(NamedTuple):
    description: str
    mend: str | None = None  # without one, only another backend is right


def faults(config: VllmConfig, spec: LayerSpec) -> list[StockFault]:
    model, window = config.model_config, spec.mask.window
    if (model.architecture or "").startswith(_OWN_ARCHITECTURES):
        return []
    if window is not None and window >= model.max_model_len:  # so long a window hides nothing
        window = None
    found = [StockFault(f"vllm-ascend ignores {each.value}") for each in _IGNORED if each in spec.features]
    return [*found, *(_cached_faults if spec.cached else _encoder_faults)(config, spec, window)]


def _encoder_faults(config: VllmConfig, spec: LayerSpec, window: int | None) -> Iterator[StockFault]:
    if window is not None and (drops := release.drops_encoder_windows()) is not False:
        is_reached = not any(_other_attention(config, spec))
        mend = ENCODER_WINDOW if drops and is_reached else None
        yield StockFault("vllm-ascend ignores a window in an encoder", mend)
    if spec.scores.sinks:
        yield StockFault("vllm-ascend ignores sinks in an encoder")
    predates_hybrids = not release.has_file("worker/v2/model_states/hybrid_encoder.py")
    if config.model_config.is_hybrid and predates_hybrids and flags_encoder_layers_causal():
        yield StockFault("this vllm-ascend runs a hybrid model's bidirectional layers as causal")


def _cached_faults(config: VllmConfig, spec: LayerSpec, window: int | None) -> Iterator[StockFault]:
    if spec.mask.spans:
        # The mend runs the plugin's kernel, so any option that only stock supports rules it out.
        is_mendable = release.takes_span_steps() and not any(stock_only_options(config))
        yield StockFault(IGNORES_SPANS, SPAN_STEPS if is_mendable else None)
    if option := next(_other_attention(config, spec), None):
        for name, is_used in (("a window", window is not None), ("sinks", spec.scores.sinks)):
            if is_used:
                yield StockFault(f"vllm-ascend does not honour {name} with {option}")
    elif window is not None and spec.mask.direction is not Direction.BY_SEQUENCE:
        yield from _wide_window(window)
    if Feature.VALUE_SIZE in spec.features:
        yield StockFault("vllm-ascend takes a layer's values to have the head size of its keys")
    if beyond := _beyond_its_operator(spec):
        yield StockFault(f"vllm-ascend's operator for cached keys does not take {beyond}")


def _wide_window(window: int) -> Iterator[StockFault]:
    if (widens := release.widens_causal_windows()) is not False:
        mend = CAUSAL_WINDOW if widens and window > 1 else None  # a reach of 0 would mean no window
        yield StockFault("vllm-ascend lets a causal window see one key too many", mend)


def _beyond_its_operator(spec: LayerSpec) -> str | None:
    layer = spec.shape(KERNEL, torch.device("cpu"))
    if layer.dtype == torch.float32:
        return "float32"
    if not suits_inference(layer) and (layer.head_size, spec.mask.window) != (_SPECIAL_HEAD_SIZE, None):
        return f"{layer.num_heads} heads of size {layer.head_size}"
    if layer.sinks and (layer.dtype != torch.bfloat16 or layer.head_size not in _SINK_HEAD_SIZES):
        return "sinks, except in bfloat16 with heads of size 64 or 128"
    return None


def stock_only_options(config: VllmConfig) -> Iterator[str]:
    """Each option in use under which no kernel of the plugin is right."""
    yield from _substitute_attention(config)
    yield from _quantised_cache(config)
    yield from context_parallel_options(config)
    if getattr(envs, "VLLM_BATCH_INVARIANT", False):
        yield "VLLM_BATCH_INVARIANT"


def context_parallel_options(config: VllmConfig) -> Iterator[str]:
    for setting in ("prefill_context_parallel_size", "decode_context_parallel_size"):
        if (size := getattr(config.parallel_config, setting)) > 1:
            yield f"{setting}={size}"


def _other_attention(config: VllmConfig, spec: LayerSpec) -> Iterator[str]:
    """Each option in use that gives this layer other code than the methods that we mend."""
    yield from _substitute_attention(config)
    if spec.cached:
        yield from _quantised_cache(config)
    if release.has_file("attention/context_parallel/attention_cp.py", when_absent=False):
        yield from context_parallel_options(config)


def _substitute_attention(config: VllmConfig) -> Iterator[str]:
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    training = extra.get("rl_config", {})
    if release.is_310p():
        yield "the Ascend 310P"
    if extra.get("xlite_graph_config", {}).get("enabled"):
        yield "xlite_graph_config"
    if training.get("enabled") and training.get("enable_training_consistency"):
        yield "enable_training_consistency"


def _quantised_cache(config: VllmConfig) -> Iterator[str]:
    if (cache_dtype := config.cache_config.cache_dtype) not in _FLOAT_CACHE_DTYPES:
        yield f"kv_cache_dtype={cache_dtype}"
    elif getattr(config.quant_config, "enable_c8_quant", False):
        yield "a checkpoint that quantises its KV cache"
