"""vLLM's own attention on XPU: which backend a layer would get, and where that is wrong or unfused."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import vllm
from vllm import envs
from vllm.config import VllmConfig

from vllm_attn_plugin.engine.compat import layers_opt_out_of_spans
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.xpu.inventory import MAX_HEAD_SIZE, Mask, has_decode, has_prefill
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.visibility.features import Feature, Features

_SCORE_FAULTS = {Feature.SOFTCAP: "ignores soft cap", Feature.ALIBI: "ignores ALiBi"}
_NO_FLAGS = {Feature.DEVICE_FLAGS: "refuses causal and bidirectional sequences in one batch"}
_NO_PREFIX = {Feature.PREFIX: "ignores a prefix beside the window"}
_NO_SPANS = {Feature.SPANS: "ignores image spans"}
_NO_WIDE_SPANS = {Feature.WIDE_SPANS: "drops image spans longer than the window"}
_COMPOSITE_HEAD_SIZES = (256, 512)


@dataclass(frozen=True)
class StockBackend:
    name: str  # completes "vLLM's ... backend"
    faults: dict[Feature, str]  # each a verb phrase
    uses_flash: bool = False
    uses_triton: bool = False

    def faults_on(self, layer: LayerShape, features: Features) -> list[str]:
        faults = [fault for feature, fault in self.faults.items() if feature in features]
        if self.uses_flash and (layer.head_size % 8 or layer.head_size > MAX_HEAD_SIZE):
            faults.append(f"cannot run head size {layer.head_size}")
        return faults

    def runs_python_loop(self, layer: LayerShape, features: Features) -> bool:
        """Whether Intel compiled no kernel for a call that vLLM makes, so its wrapper loops in Python."""
        if not self.uses_flash:
            return False
        windowed = Feature.WINDOW in features
        directions = {Feature.CAUSAL: Mask.CAUSAL, Feature.BIDIRECTIONAL: Mask.FULL}
        masks = [Mask.WINDOW] if windowed else [directions[each] for each in features & directions.keys()]
        has_decodes = not layer.paged or has_decode(layer, windowed)
        return not (has_decodes and all(has_prefill(layer, mask) for mask in masks))


@cache
def _source(*path: str) -> str:
    """The source of one of vLLM's files. Callers count a fault as fixed only on text that they recognise."""
    return Path(vllm.__path__[0], *path).read_text(encoding="utf-8")


# From 0.36, vLLM hands each sequence's causal flag to Intel's kernel.
_PASSES_FLAGS = "dynamic_causal=dynamic_causal" in _source("_xpu_ops.py")
_FLASH_FAULTS = ({} if _PASSES_FLAGS else _NO_FLAGS) | _NO_PREFIX | _SCORE_FAULTS
FLASH = StockBackend("flash", _FLASH_FAULTS | _NO_SPANS, uses_flash=True)
TRITON = StockBackend("Triton", _NO_WIDE_SPANS, uses_triton=True)
# Triton for a step with images, and flash for any other.
COMPOSITE = StockBackend("composite", _FLASH_FAULTS | _NO_WIDE_SPANS, uses_flash=True, uses_triton=True)
TURBOQUANT = StockBackend(
    "TurboQuant",
    {
        Feature.BIDIRECTIONAL: "is always causal",
        Feature.WINDOW: "ignores the window",
        Feature.SINKS: "ignores sinks",
        **_SCORE_FAULTS,
        **_NO_SPANS,
    },
)
XPU_ATTN = StockBackend(
    "XPU_ATTN",
    _NO_FLAGS
    | _NO_PREFIX
    | _NO_SPANS
    | {Feature.SOFTCAP: "refuses soft cap", Feature.ALIBI: "refuses ALiBi"},
    uses_flash=True,
)
KNOWN = {
    "FLASH_ATTN": FLASH,
    "TRITON_FLASH_ATTN": COMPOSITE,
    "XPU_ATTN": XPU_ATTN,
    "TRITON_ATTN": TRITON,
    "TRITON_ATTN_DIFFKV": TRITON,
    "TURBOQUANT": TURBOQUANT,
}
_NEVER_ASSUMED = (
    *(Feature.WINDOW, Feature.SPANS, Feature.PREFIX, Feature.DEVICE_FLAGS),
    *(Feature.SOFTCAP, Feature.SINKS, Feature.ALIBI),
)


def by_name(name: str) -> StockBackend:
    """The backend that vLLM calls `name`. One that we do not know is trusted with plain attention alone."""
    faults = {each: f"is not known to honour {each.value}" for each in _NEVER_ASSUMED}
    return KNOWN.get(name) or StockBackend(name, faults)


def stock_backend(config: VllmConfig, spec: LayerSpec, selected: str | None) -> StockBackend:
    """The backend that vLLM alone would give this layer, if the user names `selected`.

    This is a forecast, partly from vLLM's source, since `explain` has no XPU. `XpuPolicy.layer_problems`
    checks it against the backend that each layer really gets.
    """
    model, is_float32 = config.model_config, spec.dtype == torch.float32
    if cache_format(config, spec).startswith("turboquant_"):
        return TURBOQUANT
    if selected == "XPU_ATTN" or (selected and selected not in KNOWN):
        return by_name(selected)
    has_spans = model.is_mm_prefix_lm and (spec.mask.spans or not layers_opt_out_of_spans())
    if selected == "FLASH_ATTN" and (has_spans or not is_float32):
        return FLASH
    # A model whose values are narrower than its keys names a Triton backend itself.
    if selected == "TRITON_ATTN" or is_float32 or spec.value_size != spec.head_size:
        return TRITON
    if hook_forces_triton(config) or is_batch_invariant():
        return TRITON
    if has_spans:
        composite = (
            "TRITON_FLASH_ATTN" in _source("platforms", "xpu.py") and spec.head_size in _COMPOSITE_HEAD_SIZES
        )
        return COMPOSITE if composite else TRITON
    return FLASH


def cache_format(config: VllmConfig, spec: LayerSpec) -> str:
    cache = config.cache_config
    exempt = spec.mask.window is not None and "sliding_window" in cache.kv_cache_dtype_skip_layers
    return "auto" if exempt else cache.cache_dtype


def is_batch_invariant() -> bool:
    return getattr(envs, "VLLM_BATCH_INVARIANT", False)


def hook_forces_triton(config: VllmConfig) -> bool:
    """Whether the model's hook forces Triton: Unlimited-OCR's does, and older ones of Gemma 4 do."""
    from vllm.model_executor.models import config as hooks

    model = config.model_config
    hook = hooks.MODELS_CONFIG_MAP.get(model.architecture, object)
    if issubclass(hook, hooks.UnlimitedOCRForCausalLMConfig):
        return True
    spares_xpu = "attention backend choice to the XPU platform" in _source(
        "model_executor", "models", "config.py"
    )
    if spares_xpu or not issubclass(hook, hooks.Gemma4Config):
        return False
    return len({spec.head_size for spec in forecast_of(config).specs}) > 1


def has_xpu_path(model_folder: str) -> bool:
    """Whether vLLM has XPU code for a model that it implements once for each kind of hardware."""
    return Path(vllm.__path__[0], "models", model_folder, "xpu").is_dir()
