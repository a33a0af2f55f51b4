"""Makes vLLM construct a layer with its mends, on the backend that was selected for it."""

from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.attention import selector as vllm_selector
from vllm.v1.attention.backend import AttentionType

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.audit.layer_arguments import mended_arguments
from vllm_attn_plugin.engine.backend_names import ENGINE_KERNELS, backend_name
from vllm_attn_plugin.engine.layers import BuiltLayer, Selection
from vllm_attn_plugin.engine.selection.selector import select_model
from vllm_attn_plugin.engine.selection.validation import check_encoder_layer
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.engine.unknown_options import refuse_layer_options

_LATENT = "vllm_attn_plugin.engine.backend.latent"
_LAYERS = "vllm.model_executor.layers.attention"
# These layer classes select a backend before `Attention` is told the layer's options. Each maps to the
# function with which it wraps that backend's builder.
_WRAPPERS = {
    "EncoderOnlyAttention": "encoder_only_attention:create_encoder_only_attention_backend",
    "PrefillPrefixLMAttention": "encoder_only_attention:create_encoder_only_attention_backend",
    "ChunkedLocalAttention": "chunked_local_attention:create_chunked_local_attention_backend",
    "CrossAttention": "cross_attention:create_cross_attention_backend",
}
_OUR_BACKENDS = {backend_name(kernel): kernel for kernel in ENGINE_KERNELS}


def construct(
    config: VllmConfig, layer: Any, arguments: dict[str, Any], init: Callable[..., None], built: BuiltLayer
) -> BuiltLayer:
    """Call `init` with mended arguments. Returns `built`, with the selection that really took effect."""
    state, arguments = state_of(config), mended_arguments(arguments, built.unmended, built.spec)
    state.building = built
    forget_selections()
    try:
        init(layer, **arguments | {"attn_backend": _backend(layer, arguments, built)})
    finally:
        state.building = None
        forget_selections()
    if (kernel := _OUR_BACKENDS.get(layer.attn_backend.get_name())) != built.selection.kernel:
        built = replace(built, selection=Selection(kernel, "the model chooses this layer's backend itself"))
    if built.selection.kernel:
        refuse_layer_options(init, arguments)
    if built.spec.mask.clamp_spans != built.unmended.mask.clamp_spans:
        layer.mm_prefix_clamp_sliding_window = built.spec.mask.clamp_spans
    return built


def construct_latent(
    layer: Any, arguments: dict[str, Any], init: Callable[..., None], built: BuiltLayer
) -> None:
    arguments = arguments | {"scale": built.spec.scores.scale}
    if kernel := built.selection.kernel:
        arguments["attn_backend"] = resolve_name(f"{_LATENT}:{kernel.title()}LatentBackend")
        arguments["prefill_backend_cls"] = resolve_name(f"{_LATENT}:NoPrefill")
    init(layer, **arguments)


def forget_selections() -> None:
    """Clear the cache of vLLM's selector. It is keyed by a few layer options, and we select by more."""
    vllm_selector._cached_get_attn_backend.cache_clear()


def our_backend_path(config: VllmConfig, named: Any, options: Any) -> str | None:
    """The path of our backend, or None for stock. `options` is vLLM's `AttentionSelectorConfig`."""
    if options.attn_type == AttentionType.ENCODER_ONLY:
        check_encoder_layer(config)
    if options.use_mla or options.use_sparse:
        return None
    state = state_of(config)
    layer = state.building
    if (kernel := (layer.selection if layer else select_model(config, named)).kernel) is None:
        return None
    # vLLM sets this for the whole model, though some of its layers may get no spans.
    if layer and not layer.spec.mask.spans:
        options = options._replace(use_mm_prefix=False)
    backend = resolve_name(path := state.policy.backend_path(kernel))
    if reasons := backend.validate_configuration(device_capability=None, **options._asdict()):
        raise ValueError(
            f"{backend.get_name()} cannot serve this model: {'; '.join(reasons)}. Change those options, "
            f"or set {settings.BACKEND_VARIABLE}=off to use the engine's own backend."
        )
    return path


def _backend(layer: Any, arguments: dict[str, Any], built: BuiltLayer) -> type | None:
    """The backend to pass to the constructor. None lets it ask vLLM's selector."""
    given, spec = arguments.get("attn_backend"), built.spec
    reshaped = (spec.cached, spec.mask.chunk) != (built.unmended.cached, built.unmended.mask.chunk)
    reshaped |= built.unmended.mask.bidirectional_prompt and not spec.mask.bidirectional_prompt
    if reshaped:
        _change_class(layer, built)
    elif given is None or _OUR_BACKENDS.get(given.get_name()) == built.selection.kernel:
        return given
    if (wrapper := _WRAPPERS.get(type(layer).__name__)) is None:
        # A model names one of vLLM's general backends only because the selector is not told its value size,
        # so that choice can be overridden.
        is_general = given is not None and given.__module__.startswith("vllm.v1.attention.backends.")
        return None if reshaped or (is_general and type(layer).__name__ == "Attention") else given
    cache = arguments.get("cache_config")
    underlying = vllm_selector.get_attn_backend(
        spec.head_size,
        spec.dtype,
        cache.cache_dtype if cache else "auto",
        attn_type=arguments.get("attn_type", AttentionType.DECODER),
    )
    return resolve_name(f"{_LAYERS}.{wrapper}")(underlying, *filter(None, [spec.mask.chunk]))


def _change_class(layer: Any, built: BuiltLayer) -> None:
    """Change a layer's class to the one whose cache suits its mended rule. It has no attributes yet."""
    chunk = built.spec.mask.chunk
    name = "ChunkedLocalAttention" if chunk else "Attention" if built.spec.cached else "EncoderOnlyAttention"
    layer.__class__ = resolve_name(f"{_LAYERS}:{name}")
    vars(layer)["attention_chunk_size"] = chunk
