"""Once its cache exists, each worker probes the stock layers that the plugin corrected."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.engine.policy import current_policy
from vllm_attn_plugin.engine.record import record_of
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _allocate(allocate: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    allocate(wrapper, *args, **kwargs)
    if not getattr(wrapper.vllm_config.cache_config, "enable_extensible_kv_cache", False):
        _probe(wrapper.worker)


def _extend(extend: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """An extensible cache has no memory until now."""
    extend(wrapper, *args, **kwargs)
    _probe(wrapper.worker)


def _probe(worker: Any) -> None:
    layers = record_of(worker.vllm_config).layers.values()
    if settings.self_check() and any(layer.treatment.corrections for layer in layers):
        from vllm_attn_plugin.engine.layer_probe import probe_corrected_layers

        probe_corrected_layers(worker)
    if settings.self_check() and releases.untested(*current_policy().packages):
        from vllm_attn_plugin.engine.layer_probe import probe_on_untested_release

        probe_on_untested_release(worker)


def _edit(module: ModuleType) -> None:
    wrapper = member(module, "WorkerWrapperBase")
    wrap(wrapper, "initialize_from_config", _allocate)
    if hasattr(wrapper, "extend_kv_cache"):
        wrap(wrapper, "extend_kv_cache", _extend)


PATCH = Patch(
    "correction_probe",
    purpose="A stock layer that the plugin corrects in place is probed on the device before it serves. On an "
    "untested release, so is each kind of layer that it serves or mends",
    reason="A vendor's change could turn a correction into a fault, and nothing would say so",
    scope="Every platform",
    exit="Once plugins get a hook after the cache is allocated",
    edits={"vllm.v1.worker.worker_base": _edit},
)
