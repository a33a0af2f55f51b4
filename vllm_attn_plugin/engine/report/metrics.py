"""The `vllm_attn_plugin_*` series. An engine computes them at start-up, and each API server shows them."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import vllm_attn_plugin
from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.route_table import Verdict, count_layers
from vllm_attn_plugin.engine.report.routes import RouteReport
from vllm_attn_plugin.kernels.route import Cause

# For each series: its labels besides `model_name` and `engine`, and its help text.
SERIES = {
    "info": (("version", "backend", "strict"), "Always 1: the plugin is active, with these settings."),
    "layers": (("kernel",), "Attention layers, by the kernel that runs them."),
    "mended_layers": (("mend",), "Layers that a mend applies to."),
    "fallback_layers": (("reason",), "Layers that do not run on the kernel that was asked for."),
    "self_check_layers": (("result",), "Layers, by the result of the start-up self-check."),
    "model_checked": ((), "1 if the model's layers were compared with its reference, or else 0."),
}


class Measurement(NamedTuple):
    series: str
    labels: tuple[str, ...]
    value: int


def measurements_of(report: RouteReport) -> Iterator[Measurement]:
    """The series' values. What never occurred is 0, so that an alert can tell it from a missing plugin."""
    routes = report.routes
    yield Measurement(
        "info", (vllm_attn_plugin.__version__, settings.backend(), str(int(settings.strict()))), 1
    )
    yield Measurement("model_checked", (), int(report.unchecked_reason is None))
    for kernel in {route.kernel for route in routes}:
        yield Measurement("layers", (kernel,), count_layers(each for each in routes if each.kernel == kernel))
    for mend in {mend for route in routes for mend in route.mends}:
        yield Measurement(
            "mended_layers", (mend,), count_layers(each for each in routes if mend in each.mends)
        )
    for cause in Cause:
        fell_back = (each for each in routes if each.cause is cause)
        yield Measurement("fallback_layers", (cause.value,), count_layers(fell_back))
    for verdict in Verdict:
        judged = (each for each in routes if each.verdict is verdict)
        yield Measurement("self_check_layers", (verdict.value,), count_layers(judged))


def publish(measurements: Iterable[Iterable], model_name: str, engine: int) -> None:
    """Set the gauges for one engine. Its measurements come over the wire, as lists."""
    for series, labels, value in measurements:
        _gauge(series).labels(model_name, str(engine), *labels).set(value)


@cache
def _gauge(series: str) -> Any:
    from prometheus_client import Gauge

    labels, text = SERIES[series]
    # Every API server reports every engine, so their values must not be added up.
    name = f"{settings.PLUGIN_NAME}_{series}"
    return Gauge(name, text, ("model_name", "engine", *labels), multiprocess_mode="mostrecent")
