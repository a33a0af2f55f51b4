"""An engine logs its routes once its workers are ready, and API servers fetch its series once."""

from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

# The attribute of an engine core that API servers call.
_SAMPLES = "vllm_attn_plugin_samples"


def _report(initialise: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm_attn_plugin.engine.metrics import samples_of
    from vllm_attn_plugin.engine.model_audit import unchecked_problems
    from vllm_attn_plugin.engine.reference import reading_of
    from vllm_attn_plugin.engine.refusals import refuse
    from vllm_attn_plugin.engine.report import Report, worker_report

    caches = initialise(core, *args, **kwargs)
    report = Report.merged(core.model_executor.collective_rpc(worker_report))
    if not reading_of(
        core.vllm_config.model_config
    ).problem:  # which the configuration's check has dealt with
        refuse(unchecked_problems(report.unchecked_reason))
    if report.not_compared:
        logger.warning(
            "vllm-attn-plugin: not compared: %s. The reading of the model's code lost track there, so vLLM's "
            "choice stands. Test it with `vllm-attn verify --model`.",
            ", ".join(report.not_compared),
        )
    logger.info("vllm-attn-plugin: these routes serve the model.\n%s", str(report))
    setattr(core, _SAMPLES, list(samples_of(report)).copy)
    return caches


async def _publish(supported_tasks: Callable[..., Awaitable], client: Any) -> Any:
    """A server asks for the engines' tasks once, before it listens."""
    from vllm_attn_plugin.engine.metrics import publish

    tasks = await supported_tasks(client)
    for rank, engine in zip(client.engine_ranks_managed, client.core_engines, strict=True):
        try:
            samples = await client._call_utility_async(_SAMPLES, engine=engine)
        except Exception as error:  # an engine on another host may run without the plugin
            logger.warning("vllm-attn-plugin: engine %d reports no routes to /metrics: %s", rank, error)
        else:
            publish(samples, client.vllm_config.model_config.served_model_name, rank)
    return tasks


def _edit_core(module: ModuleType) -> None:
    # A new process loads plugins inside `__init__`, so that itself cannot be wrapped in time.
    wrap(member(module, "EngineCore"), "_initialize_kv_caches", _report)


def _edit_client(module: ModuleType) -> None:
    member(client := member(module, "AsyncMPClient"), "_call_utility_async")
    wrap(client, "get_supported_tasks_async", _publish)


PATCH = Patch(
    "route_report",
    purpose="Start-up logs the routes that really run, and `/metrics` counts them",
    reason="Only workers know their routes, and vLLM gives a plugin no way from them to the API server",
    scope="Every platform",
    exit="Once workers can report a plugin's metrics",
    edits={"vllm.v1.engine.core": _edit_core, "vllm.v1.engine.core_client": _edit_client},
    skippable=False,
)
