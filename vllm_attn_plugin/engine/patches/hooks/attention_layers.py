"""The constructor of every layer calls `lifecycle.build_layer`, or `build_latent_layer`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config

from vllm_attn_plugin.engine import lifecycle
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, own_class, wrap


def _construct(init: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    config = get_current_vllm_config()
    if config.model_config is None:
        return init(layer, *args, **kwargs)
    names = list(inspect.signature(init).parameters)[1:]
    build = lifecycle.build_latent_layer if "kv_lora_rank" in names else lifecycle.build_layer
    return build(config, layer, dict(zip(names, args, strict=False)) | kwargs, init)


@contextmanager
def _mark_tower(
    mark: Callable[..., Any], model: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any
) -> Iterator[None]:
    # With `targets`, the context also covers the text model's construction, so it marks no tower.
    with (
        mark(model, vllm_config, *args, **kwargs),
        lifecycle.building_tower(vllm_config, kwargs.get("targets") is None),
    ):
        yield


def _edit_layer(module: ModuleType) -> None:
    parameters = ["per_layer_sliding_window", "logits_soft_cap", "attn_type", "attn_backend", "prefix"]
    wrap(member(module, "Attention"), "__init__", _construct, parameters)


def _edit_latent_layer(module: ModuleType) -> None:
    wrap(own_class(module, "MLAAttention"), "__init__", _construct, ["kv_lora_rank", "use_sparse", "prefix"])


def _edit_interfaces(module: ModuleType) -> None:
    wrap(member(module, "SupportsMultiModal"), "_mark_tower_model", _mark_tower, ["vllm_config", "targets"])


PATCH = Patch(
    "attention_layers",
    purpose="Each layer is compared with the model's reference, mended, and given a backend of its own",
    reason="vLLM builds some layers without an option that their model asks for, and selects a backend by "
    "only a few of a layer's options",
    scope="Every platform",
    exit="Once plugins get a hook on a layer's construction",
    edits={
        "vllm.model_executor.layers.attention.attention": _edit_layer,
        "vllm.model_executor.layers.attention.mla_attention": _edit_latent_layer,
        "vllm.model_executor.models.interfaces": _edit_interfaces,
    },
    skippable=False,
)
