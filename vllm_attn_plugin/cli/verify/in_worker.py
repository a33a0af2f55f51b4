"""What `verify --model` asks of each of the engine's workers."""

from typing import Any

from vllm_attn_plugin.checks.route_table import Verdict
from vllm_attn_plugin.engine.probe.layer_probe import Probed, probe_model
from vllm_attn_plugin.engine.report.routes import backend_of, worker_report
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.kernels.route import Cause
from vllm_attn_plugin.models.findings import Outcome


def probe_and_report(worker: Any) -> dict[str, Any]:
    config, report = worker.vllm_config, worker_report(worker)
    state, probed = state_of(config), {result.layer: result for result in probe_model(worker)}
    layers, not_run = [], []
    for route in report.routes:
        result = probed.get(
            route.layer, Probed(route.layer, Verdict.NOT_RUN, "it is neither a dense nor a latent layer")
        )
        layers.append(
            {
                "name": route.layer,
                "rank": route.rank,
                "attention": route.kind,
                "backend": backend_of(config.compilation_config.static_forward_context.get(route.layer)),
                "kernel": route.kernel,
                "fell_back_from": route.asked,
                "mends": list(route.mends),
                "self_check": route.verdict.value,
                "probe": result.verdict.value,
                "detail": result.text or None,
            }
        )
        if route.cause is Cause.UNAVAILABLE:
            not_run.append(f"the {route.asked} kernel, which was asked for but is unavailable")
    if report.unchecked_reason:
        not_run.append(f"the layers' comparison with the model's own code: {report.unchecked_reason}")
    not_run += [
        f"the comparison of the layers' {name} with the model's own code" for name in report.coverage.unread
    ]
    # Add what the probe cannot see: it passes on a faulty kernel's fallback, and misses what a layer is never
    # told.
    problems = [f"the {fault.kernel.name} kernel: {fault.text}" for fault in state.self_check.faults]
    problems += [
        finding.text.partition(". It is served")[0] + f". {finding.cure}".rstrip(". ")
        for finding in state.findings
        if finding.outcome is Outcome.SKIPPED
    ]
    disputes = [finding.name for finding in state.findings if finding.outcome is Outcome.DISPUTED]
    return {"layers": layers, "problems": problems, "not_run": not_run, "disputes": disputes}
