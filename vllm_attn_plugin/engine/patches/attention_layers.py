"""Every dense layer passes through `audit.audit_layer` as it is constructed."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention import selector
from vllm.v1.attention.backend import AttentionType

from vllm_attn_plugin.engine.audit import audit_layer
from vllm_attn_plugin.engine.backend_names import ENGINE_KERNELS, backend_name
from vllm_attn_plugin.engine.built_layer import mended_arguments
from vllm_attn_plugin.engine.policy import current_policy
from vllm_attn_plugin.engine.record import BuiltLayer, record_of
from vllm_attn_plugin.engine.refusals import refuse
from vllm_attn_plugin.engine.treatment import Treatment
from vllm_attn_plugin.engine.unknown_options import refuse_layer_options
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

_LAYERS = "vllm.model_executor.layers.attention"
# These choose a backend before their base class is told the layer's options, and wrap its builder.
_WRAPPERS = {
    "EncoderOnlyAttention": "encoder_only_attention:create_encoder_only_attention_backend",
    "PrefillPrefixLMAttention": "encoder_only_attention:create_encoder_only_attention_backend",
    "ChunkedLocalAttention": "chunked_local_attention:create_chunked_local_attention_backend",
    "CrossAttention": "cross_attention:create_cross_attention_backend",
}
_OUR_BACKENDS = {backend_name(kernel): kernel for kernel in ENGINE_KERNELS}


def _construct(construct: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    config = get_current_vllm_config()
    if config.model_config is None:
        return construct(layer, *args, **kwargs)
    names = list(inspect.signature(construct).parameters)[1:]
    arguments = dict(zip(names, args, strict=False)) | kwargs
    record, built = record_of(config), audit_layer(config, layer, arguments)
    arguments = mended_arguments(arguments, built.unmended, built.spec)
    record.building = built
    # The selector remembers its answers by a few of a layer's options, but ours depend on all of them.
    selector._cached_get_attn_backend.cache_clear()
    try:
        construct(layer, **arguments | {"attn_backend": _backend(config, layer, arguments, built)})
    finally:
        record.building = None
        selector._cached_get_attn_backend.cache_clear()
    if (kernel := _OUR_BACKENDS.get(layer.attn_backend.get_name())) != built.treatment.kernel:
        built = replace(built, treatment=Treatment(kernel, "the model chooses this layer's backend itself"))
    if built.treatment.kernel:
        refuse_layer_options(construct, arguments)
    refuse(current_policy().layer_problems(config, built, layer.attn_backend.get_name()))
    if built.spec.mask.clamp_spans != built.unmended.mask.clamp_spans:
        layer.mm_prefix_clamp_sliding_window = built.spec.mask.clamp_spans
    record.layers[layer.layer_name] = built
    return None


def _backend(config: VllmConfig, layer: Any, arguments: dict[str, Any], built: BuiltLayer) -> type | None:
    """None lets the constructor ask the selector."""
    given, spec = arguments.get("attn_backend"), built.spec
    reshaped = (spec.cached, spec.mask.chunk) != (built.unmended.cached, built.unmended.mask.chunk)
    reshaped |= built.unmended.mask.bidirectional_prompt and not spec.mask.bidirectional_prompt
    if reshaped:
        _change_class(layer, built)
    elif given is None or _OUR_BACKENDS.get(given.get_name()) == built.treatment.kernel:
        return given
    if (wrapper := _WRAPPERS.get(type(layer).__name__)) is None:
        # A model names one of vLLM's general backends for want of a selector that knows its value size.
        is_general = given is not None and given.__module__.startswith("vllm.v1.attention.backends.")
        return None if reshaped or (is_general and type(layer).__name__ == "Attention") else given
    cache = arguments.get("cache_config")
    underlying = selector.get_attn_backend(
        spec.head_size,
        spec.dtype,
        cache.cache_dtype if cache else "auto",
        attn_type=arguments.get("attn_type", AttentionType.DECODER),
    )
    return resolve_name(f"{_LAYERS}.{wrapper}")(underlying, *filter(None, [spec.mask.chunk]))


def _change_class(layer: Any, built: BuiltLayer) -> None:
    """The class decides the layer's cache. Nothing has been set on the instance yet."""
    chunk = built.spec.mask.chunk
    name = "ChunkedLocalAttention" if chunk else "Attention" if built.spec.cached else "EncoderOnlyAttention"
    layer.__class__ = resolve_name(f"{_LAYERS}:{name}")
    vars(layer)["attention_chunk_size"] = chunk


def _edit(module: ModuleType) -> None:
    parameters = ["per_layer_sliding_window", "logits_soft_cap", "attn_type", "attn_backend", "prefix"]
    wrap(member(module, "Attention"), "__init__", _construct, parameters)


PATCH = Patch(
    "attention_layers",
    purpose="Each layer is compared with the model's reference, mended, and given a backend of its own",
    reason="vLLM builds some layers without an option of their model, and picks a backend by a few options",
    scope="Every platform",
    exit="Once plugins get a hook on a layer's construction",
    edits={f"{_LAYERS}.attention": _edit},
    skippable=False,
)
