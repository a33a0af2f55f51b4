"""What an engine's workers really run, gathered once they have checked themselves and warmed up."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm.config import VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.route_table import RouteRow, Verdict, describe, format_table, stock
from vllm_attn_plugin.engine.audit.coverage import Coverage, coverage_of
from vllm_attn_plugin.engine.layers import RoutedImpl
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.kernels.route import Cause, Route


class RouteReport(NamedTuple):
    routes: list[RouteRow]
    unchecked_reason: str | None  # why the model was not compared with its reference
    coverage: Coverage = Coverage()

    @classmethod
    def merged(cls, reports: Sequence["RouteReport"]) -> "RouteReport":
        return cls(
            [route for report in reports for route in report.routes],
            next(filter(None, (report.unchecked_reason for report in reports)), None),
            Coverage.merged([report.coverage for report in reports]),
        )

    def log(self) -> None:
        if self.coverage.unread:
            logger.warning(
                "vllm-attn-plugin: not compared: %s. That could not be read from the model's code, so vLLM's "
                "choice stands. Test it with `vllm-attn verify --model`.",
                ", ".join(self.coverage.unread),
            )
        logger.info("vllm-attn-plugin: these routes serve the model.\n%s", str(self))

    def __str__(self) -> str:
        table = format_table(self.routes) if self.routes else "This model has no attention layer."
        if self.unchecked_reason:
            return f"{table}\nThe model is unchecked: {self.unchecked_reason.rstrip('.')}."
        exceptions = f", except for its {' and '.join(self.coverage.unread)}" * bool(self.coverage.unread)
        verdict = f"The model was checked against {self.coverage.source}{exceptions}."
        return f"{table}\n{verdict}\n{self.coverage}".rstrip()


def worker_report(worker: Any) -> RouteReport:
    """One worker's part of the report. The engine core calls it through `collective_rpc`."""
    config, state = worker.vllm_config, state_of(worker.vllm_config)
    routes = [route._replace(rank=worker.rank) for route in layer_routes(config)]
    # One stage of a hybrid model's pipeline may have none of its dense layers.
    is_elsewhere = not state.layers and config.parallel_config.pipeline_parallel_size > 1
    reason = state.reading_problem if is_elsewhere else state.unchecked_reason
    return RouteReport(routes, reason, coverage_of(config, state.layers.values()))


def layer_routes(config: VllmConfig) -> Iterator[RouteRow]:
    state = state_of(config)
    layers = config.compilation_config.static_forward_context
    for name, layer in (dict.fromkeys(state.layers) | layers).items():
        built, impl = state.layers.get(name), getattr(layer, "impl", None)
        if isinstance(impl, RoutedImpl):
            route = RouteRow.of(name, describe(impl.spec), impl.route, impl.self_checked)
            if route.verdict is Verdict.PASSED:  # its kernel has, so the real layer decides
                route = route._replace(verdict=state.probed.get(name, route.verdict))
        elif built and built.spec.latent:
            kernel = built.selection.kernel or stock(backend_of(layer))
            route = RouteRow(name, describe(built.spec), kernel, state.probed.get(name, Verdict.NOT_RUN))
        elif backend := getattr(layer, "attn_backend", None):
            kind = describe(built.spec) if built else "sparse attention"
            route = RouteRow(name, kind, stock(backend.get_name()), state.probed.get(name, Verdict.NOT_RUN))
            if spans := state.span_routes.get(name):
                route = _with_span_steps(route, spans)
        else:
            continue
        if built:
            route = route._replace(
                kind="drafter: " * built.drafter + route.kind,
                reason=built.selection.reason,
                mends=(*built.mends, *built.selection.mends),
            )
            if state.unavailable_kernel and not route.cause:
                route = route._replace(asked=state.unavailable_kernel, cause=Cause.UNAVAILABLE)
        yield route


def backend_of(layer: Any) -> str:
    """The name of a layer's backend. Some vendors' latent layers are their own."""
    backend = getattr(layer, "attn_backend", None) or getattr(layer, "backend_cls", None)
    return backend.get_name() if backend else "CUSTOM"


def _with_span_steps(layer: RouteRow, steps: Route) -> RouteRow:
    """The row of a stock layer whose image steps run on our kernel. It passes only if both kernels do."""
    ours = RouteRow.of(layer.layer, layer.kind, steps, settings.self_check())
    verdict = ours.verdict if ours.verdict is Verdict.FAILED else layer.verdict
    return ours._replace(kernel=f"{layer.kernel}+{ours.kernel}", verdict=verdict)
