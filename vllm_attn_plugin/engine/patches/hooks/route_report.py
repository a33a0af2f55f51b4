"""The engine core calls `lifecycle.engine_ready`, and API servers fetch the resulting metrics."""

from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine import lifecycle
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.report.metrics import publish
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

# API servers can call any method of an engine core by name, so the core gets a method that returns the
# metrics.
_MEASUREMENTS = "vllm_attn_plugin_samples"


def _report(initialise: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    caches = initialise(core, *args, **kwargs)
    setattr(core, _MEASUREMENTS, lifecycle.engine_ready(core).copy)
    return caches


async def _publish(supported_tasks: Callable[..., Awaitable], client: Any) -> Any:
    """Publish each engine's metrics. A server calls the wrapped method once, before it listens."""
    tasks = await supported_tasks(client)
    for rank, engine in zip(client.engine_ranks_managed, client.core_engines, strict=True):
        try:
            measurements = await client._call_utility_async(_MEASUREMENTS, engine=engine)
        except Exception as error:  # an engine on another host may run without the plugin
            logger.warning("vllm-attn-plugin: engine %d reports no routes to /metrics: %s", rank, error)
        else:
            publish(measurements, client.vllm_config.model_config.served_model_name, rank)
    return tasks


def _edit_core(module: ModuleType) -> None:
    # A new process loads plugins inside `EngineCore.__init__`, which is too late to wrap `__init__` itself.
    wrap(member(module, "EngineCore"), "_initialize_kv_caches", _report)


def _edit_client(module: ModuleType) -> None:
    member(client := member(module, "AsyncMPClient"), "_call_utility_async")
    wrap(client, "get_supported_tasks_async", _publish)


PATCH = Patch(
    "route_report",
    purpose="Start-up logs the routes that really run, and `/metrics` counts them",
    reason="Only workers know their routes, and vLLM gives a plugin no channel from the workers to the API "
    "server",
    scope="Every platform",
    exit="Once workers can report a plugin's metrics",
    edits={"vllm.v1.engine.core": _edit_core, "vllm.v1.engine.core_client": _edit_client},
    skippable=False,
)
