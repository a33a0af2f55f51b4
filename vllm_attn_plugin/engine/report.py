"""What an engine's workers really run, gathered once they have checked themselves and warmed up."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.route_table import LayerRoute, Verdict, describe, format_table, stock
from vllm_attn_plugin.engine.backend_names import ENGINE_KERNELS, kernel_of
from vllm_attn_plugin.engine.impl import PluginImpl
from vllm_attn_plugin.engine.record import record_of
from vllm_attn_plugin.kernels.route import Cause, Route, get_kernel

# Set on a stock impl whose steps with spans run on our kernel. Its value has a `route`.
SPAN_ROUTE = "_vllm_attn_plugin_span_route"
_VERDICTS = {True: Verdict.PASSED, False: Verdict.FAILED, None: Verdict.NOT_RUN}


class Report(NamedTuple):
    routes: list[LayerRoute]
    unchecked_reason: str | None  # why the model was not compared with its reference
    not_compared: tuple[str, ...] = ()  # the properties of which the reading lost track

    @classmethod
    def merged(cls, reports: Sequence["Report"]) -> "Report":
        return cls(
            [route for report in reports for route in report.routes],
            next(filter(None, (report.unchecked_reason for report in reports)), None),
            tuple(dict.fromkeys(name for report in reports for name in report.not_compared)),
        )

    def __str__(self) -> str:
        table = format_table(self.routes) if self.routes else "This model has no attention layer."
        if self.unchecked_reason:
            return f"{table}\nThe model is unchecked: {self.unchecked_reason.rstrip('.')}."
        exceptions = f", except for its {' and '.join(self.not_compared)}" * bool(self.not_compared)
        return f"{table}\nThe model was checked against its reference{exceptions}."


def worker_report(worker: Any) -> Report:
    """For `collective_rpc`."""
    config, record = worker.vllm_config, record_of(worker.vllm_config)
    routes = [route._replace(rank=worker.rank) for route in layer_routes(config)]
    # One stage of a hybrid model's pipeline may have none of its dense layers.
    is_elsewhere = not record.layers and config.parallel_config.pipeline_parallel_size > 1
    reason = record.reading_problem if is_elsewhere else record.unchecked_reason
    return Report(routes, reason, tuple(record.not_compared))


def layer_routes(config: VllmConfig) -> Iterator[LayerRoute]:
    record, unavailable = record_of(config), _unavailable_request(config)
    for name, layer in config.compilation_config.static_forward_context.items():
        built, impl = record.layers.get(name), getattr(layer, "impl", None)
        if isinstance(impl, PluginImpl):
            route = LayerRoute.of(name, describe(impl.spec), impl.route, impl.self_checked)
        elif backend := getattr(layer, "attn_backend", None):
            kind = describe(built.spec) if built else "latent or sparse attention"
            probed = getattr(record.self_check, "probed", {})
            route = LayerRoute(name, kind, stock(backend.get_name()), _VERDICTS[probed.get(name)])
            if spans := getattr(impl, SPAN_ROUTE, None):
                route = _with_span_steps(route, spans.route)
        else:
            continue
        if built:
            route = route._replace(
                kind="drafter: " * built.drafter + route.kind,
                reason=built.treatment.reason,
                mends=(*built.mends, *built.treatment.corrections),
            )
            if unavailable and not route.cause:
                route = route._replace(asked=unavailable, cause=Cause.UNAVAILABLE)
        yield route


def _with_span_steps(layer: LayerRoute, steps: Route) -> LayerRoute:
    """Such a layer has passed only if both of its kernels have."""
    ours = LayerRoute.of(layer.layer, layer.kind, steps, settings.self_check())
    verdict = ours.verdict if ours.verdict is Verdict.FAILED else layer.verdict
    return ours._replace(kernel=f"{layer.kernel}+{ours.kernel}", verdict=verdict)


def _unavailable_request(config: VllmConfig) -> str | None:
    """The kernel that the user named, if `auto` had to take its place."""
    name = kernel_of(config.attention_config.backend) or settings.backend()
    if name not in settings.KERNEL_NAMES:
        return None
    device = torch.device(current_platform.device_type)
    return name if name not in ENGINE_KERNELS or get_kernel(name).unavailable(device) else None
