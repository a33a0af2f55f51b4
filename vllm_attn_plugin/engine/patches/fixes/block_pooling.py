"""Voxtral Realtime's causal audio encoder accepts our backends."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine.backend_names import ENGINE_KERNELS, backend_name
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

_MODULE = "vllm.model_executor.models.whisper_causal"
_LISTED = "TritonAttentionBackend"


def _accept_ours(create: Callable[..., type], underlying_attn_backend: Any, *args: Any) -> type:
    if underlying_attn_backend.get_name() not in map(backend_name, ENGINE_KERNELS):
        return create(underlying_attn_backend, *args)
    # The list of accepted backends is local to `create`, but built from the module's globals. So ours stands
    # in for one of those during this call.
    module = import_module(_MODULE)
    listed = member(module, _LISTED)
    setattr(module, _LISTED, underlying_attn_backend)
    try:
        return create(underlying_attn_backend, *args)
    finally:
        setattr(module, _LISTED, listed)


def _edit(module: ModuleType) -> None:
    parameters = ["underlying_attn_backend", "block_pool_size"]
    wrap(module, "create_whisper_attention_backend_with_block_pooling", _accept_ours, parameters)


PATCH = Patch(
    "block_pooling",
    purpose="Voxtral Realtime's block-pooled encoder layers run on the plugin's kernels",
    reason="vLLM accepts only five of its own backends for those layers, though its wrapper needs nothing "
    "specific to them",
    scope="Voxtral Realtime, on every engine and platform",
    exit="Once vLLM drops its list of accepted backends",
    edits={_MODULE: _edit},
    model_types=("voxtral", "voxtral_realtime"),
)
