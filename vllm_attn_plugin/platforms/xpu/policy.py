"""What `auto` means on an Intel GPU, and what cannot run there."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import torch
from vllm.config import CUDAGraphMode, VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.audit.deployed_reading import is_sparse
from vllm_attn_plugin.engine.audit.forecast import is_encoder
from vllm_attn_plugin.engine.layers import BuiltLayer, Selection
from vllm_attn_plugin.engine.policy import Policy
from vllm_attn_plugin.engine.refusals import refusal
from vllm_attn_plugin.engine.selection.selector import named_backend
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.kernels.route import fallbacks, get_kernel
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.xpu.inventory import has_decode
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.platforms.xpu import latent_choice, stock

_DEVICE = torch.device("xpu")
_XPU = get_kernel("xpu")


class XpuPolicy(Policy):
    patches = (f"{__package__}.patches",)
    skippable: ClassVar[dict[str, str]] = {
        "xpu_stock_backend": "The backend that was asked for gets this model's attention wrong",
        "xpu_cache_format": "The only backend that reads this cache gets this model's attention wrong",
        "xpu_padded_pages": "vLLM's flash backend reads other keys than the sequence's own",
        "xpu_context_parallelism": "Each rank sees only its own part of a prompt",
        "xpu_deepseek_v41": "vLLM builds NVIDIA's model, which fails for lack of FlashMLA",
    }
    probes_stock_layers = True

    def select(self, config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Selection:
        spec = _as_stored(config, spec)
        backend = _stock_backend(config, spec)
        its = f"vLLM's {backend.name} backend"
        faults = tuple(f"{its} {fault}" for fault in backend.faults_on(_shape(spec), spec.features))
        if not _can_read(cache := stock.cache_format(config, spec)):
            return Selection(None, f"only vLLM's backends read a {cache} cache", faults)
        if not faults and (slowness := _slowness(config, spec, backend)) is None:
            return Selection(None, f"{its} serves it as well as the plugin could")
        kernel, reason = _best_kernel(spec, faults[0] if faults else f"{its} {slowness}")
        lost = _lost(config, backend, kernel)
        if lost and not faults:
            return Selection(None, f"{its} is right, and the plugin's kernels lack {' and '.join(lost)}")
        return Selection(kernel, reason, faults, lost=lost)

    def select_latent(self, config: VllmConfig, spec: LayerSpec) -> Selection:
        cache, rule = config.cache_config.cache_dtype, spec.latent
        is_refused = rule and rule.top_k and not spec.mask.window and cache.startswith("fp8")
        if is_refused and not (settings.skips(latent_choice.SKIP_NAME) or self.unavailable("triton")):
            return Selection("triton", f"vLLM's sparse backend takes no {cache} cache on XPU")
        reason = "start-up keeps Intel's fused kernel, and times ours against any of vLLM's in Triton"
        return Selection(None, reason)

    def cache_ready(self, config: VllmConfig, device: torch.device) -> None:
        latent_choice.choose_kernels(config, device)

    def lost_with(self, config: VllmConfig, kernel: str) -> tuple[str, ...]:
        specs = forecast_of(config).specs
        lost = (each for spec in specs for each in _lost(config, _stock_backend(config, spec), kernel))
        return tuple(dict.fromkeys(lost))

    def problems(self, config: VllmConfig, selection: Selection) -> Iterator[Exception]:
        """Yield the refusals of vLLM's own backends, which its XPU platform never validates."""
        model, kinds = config.model_config, forecast_of(config).kinds
        if model.hf_config.model_type == "deepseek_v41" and not stock.has_xpu_path("deepseek_v41"):
            problem = "This vLLM has no XPU path for DeepSeek V4.1, and the plugin adds none."
            yield refusal("xpu_deepseek_v41", NotImplementedError(f"{problem} Use V4, or other hardware."))
        size = config.parallel_config.prefill_context_parallel_size
        if size > 1 and kinds and selection.kernel is None and not is_encoder(config):
            problem = (
                f"prefill_context_parallel_size={size} is not supported by any dense attention backend "
                "on XPU. Set it to 1, and use tensor parallelism instead."
            )
            yield refusal("xpu_context_parallelism", NotImplementedError(problem))
        for kind in kinds:
            yield from _stock_problems(config, _as_stored(config, kind.spec))

    def layer_problems(self, config: VllmConfig, layer: BuiltLayer, backend: str) -> Iterator[Exception]:
        """Yield the refusals of a stock layer whose real backend is not the one that was forecast."""
        if layer.selection.kernel or layer.drafter or is_sparse(config.model_config):
            return
        spec, given = _as_stored(config, layer.spec), stock.by_name(backend)
        if given is not _stock_backend(config, spec):
            for fault in given.faults_on(_shape(spec), spec.features):
                problem = f"vLLM's {backend} backend {fault} on XPU. Set {settings.BACKEND_VARIABLE}=xpu."
                yield refusal("xpu_stock_backend", ValueError(problem))


def _stock_problems(config: VllmConfig, spec: LayerSpec) -> Iterator[Exception]:
    """The refusals of a layer that stock gets wrong, and that `auto` may not replace."""
    backend, cache = _stock_backend(config, spec), stock.cache_format(config, spec)
    for fault in backend.faults_on(_shape(spec), spec.features):
        if not _can_read(cache):
            cure = "Use auto or fp8"
            if backend is stock.TURBOQUANT and spec.mask.window:
                cure += ", or exempt windowed layers with --kv-cache-dtype-skip-layers sliding_window"
                cure += ", which vLLM 0.30 rejects"
            problem = f"With --kv-cache-dtype {cache}, vLLM's {backend.name} backend {fault} on XPU. {cure}."
            yield refusal("xpu_cache_format", ValueError(problem))
        elif selected := _selected(config, spec):
            problem = (
                f"--attention-backend {selected} {fault} on XPU, so it cannot serve this model. "
                "Leave the flag out."
            )
            yield refusal("xpu_stock_backend", ValueError(problem))


def _selected(config: VllmConfig, spec: LayerSpec) -> str | None:
    """The stock backend that the user asked for."""
    selected = named_backend(config, spec)
    return selected.name if selected and selected.get_path().startswith("vllm.") else None


def _stock_backend(config: VllmConfig, spec: LayerSpec) -> stock.StockBackend:
    return stock.stock_backend(config, spec, _selected(config, spec))


def _as_stored(config: VllmConfig, spec: LayerSpec) -> LayerSpec:
    cache, window = stock.cache_format(config, spec), spec.mask.window
    if cache == "auto":
        return replace(spec, kv_dtype=spec.dtype)
    # No harm comes of ignoring a window that no sequence outgrows.
    if not _can_read(cache) and window and window >= config.model_config.max_model_len:
        return replace(spec, mask=replace(spec.mask, window=None))
    return spec


def _can_read(cache_format: str) -> bool:
    from vllm_attn_plugin.engine.backend.classes import PluginBackend

    return cache_format in PluginBackend.supported_kv_cache_dtypes


def _shape(spec: LayerSpec) -> LayerShape:
    return spec.shape(_XPU, _DEVICE)


def _slowness(config: VllmConfig, spec: LayerSpec, backend: stock.StockBackend) -> str | None:
    """Why a stock backend that is right is slower than `xpu` would be, or None."""
    if backend.runs_python_loop(_shape(spec), spec.features):
        return f"would run a Python loop at head size {spec.head_size}"
    # Once one layer is replaced, a model's hook no longer forces Triton on the others. So replace all or
    # none.
    together = forecast_of(config).specs if stock.hook_forces_triton(config) else []
    if backend.uses_triton and all(map(_runs_fused, together or [spec])):
        return "leaves Intel's fused kernel"
    return None


def _runs_fused(spec: LayerSpec) -> bool:
    """Whether `xpu` has both prefill and decode kernels for the layer.

    Without a decode kernel, each token costs a whole tile of rows.
    """
    decodes = not spec.cached or has_decode(_shape(spec), windowed=spec.mask.window is not None)
    return _why_not_xpu(spec) is None and decodes


def _why_not_xpu(spec: LayerSpec) -> str | None:
    unavailable = _XPU.unavailable(_DEVICE) if torch.xpu.is_available() else None
    return unavailable or _XPU.unsupported(_shape(spec), spec.features)


def _best_kernel(spec: LayerSpec, reason: str) -> tuple[str, str]:
    if (cause := _why_not_xpu(spec)) is None:
        return _XPU.name, reason
    fallback = next(fallbacks(_XPU, _DEVICE)).name if torch.xpu.is_available() else str(_XPU.fallback)
    return fallback, f"{reason}, and the xpu kernel cannot help: {cause}"


def _lost(config: VllmConfig, backend: stock.StockBackend, kernel: str) -> tuple[str, ...]:
    """The features that this deployment uses, `backend` has, and `kernel` lacks.

    See `engine/backend/builder.py` on graphs.
    """
    mode = config.compilation_config.cudagraph_mode
    is_set = isinstance(mode, CUDAGraphMode)  # otherwise vLLM's default applies, which has full graphs
    graphs = not config.model_config.enforce_eager and (not is_set or mode.has_full_cudagraphs())
    replays_anything = graphs and backend is stock.TRITON
    has_spans = any(spec.mask.spans for spec in forecast_of(config).specs)
    lost = {
        "batch invariance": stock.is_batch_invariant(),
        "decode context parallelism": config.parallel_config.decode_context_parallel_size > 1,
        "full graphs of mixed batches": replays_anything
        and mode == CUDAGraphMode.FULL
        and (has_spans or not get_kernel(kernel).replays_any_lengths),
        "full graphs under speculation": replays_anything
        and config.speculative_config is not None
        and has_spans
        and not getattr(config, "use_v2_model_runner", True),
    }
    return tuple(feature for feature, is_lost in lost.items() if is_lost)
