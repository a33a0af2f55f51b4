"""`vllm-attn explain`: what a model asks for, what vLLM builds, and what would serve it."""

import os
from argparse import Namespace
from dataclasses import replace
from typing import Any
from unittest import mock

from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.explain.drawing import grids
from vllm_attn_plugin.cli.explain.wording import report_text, rule_text
from vllm_attn_plugin.cli.machine import start_up_error
from vllm_attn_plugin.cli.output import Report
from vllm_attn_plugin.cli.serve_line import advice_for, engine_arguments
from vllm_attn_plugin.kernels.route import choose_route, get_kernel
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.visibility.features import Feature


def run(arguments: Namespace) -> Report:
    engine, _ = engine_arguments(arguments.serve_line)
    data = {"model": engine.model, "platform": arguments.platform}
    try:
        from vllm_attn_plugin.cli.explain.other_platform import configure_for

        engine.skip_tokenizer_init = True
        data |= _explanation(configure_for(arguments.platform, engine))
    except Exception as error:  # a config with a field missing can raise any kind
        data["error"] = start_up_error(error) + advice_for(engine)
    if "error" in data:
        return Report(data, f"Start-up would fail.\n{data['error']}", ok=False)
    return Report(data, report_text(data), data["checked"] or None)


def _explanation(config: Any) -> dict[str, Any]:
    from vllm_attn_plugin.cli.explain.dry_build import dry_build
    from vllm_attn_plugin.engine import lifecycle
    from vllm_attn_plugin.engine.audit.coverage import coverage_of
    from vllm_attn_plugin.engine.audit.forecast import kinds_of, on_one_rank
    from vllm_attn_plugin.engine.audit.model_audit import unchecked_problems
    from vllm_attn_plugin.engine.layers import LayerKind
    from vllm_attn_plugin.engine.refusals import refuse
    from vllm_attn_plugin.engine.state import forecast_of, state_of

    if settings.backend() == settings.OFF:  # start-up has not read the model: read it, but mend nothing
        with mock.patch.dict(os.environ, {settings.SKIP_VARIABLE: settings.ALL}):
            lifecycle.decide(config)
    # Describing the forecast finds an invalid configuration sooner than the slow build would.
    layers = [_describe(config, kind) for kind in forecast_of(config).kinds]
    built = dry_build(config)
    if built.refusal:
        return {"error": built.refusal}
    state = replace(state_of(config), layers=built.layers)
    problem = state.reading_problem
    if state.layers:
        by_kind: dict[LayerSpec, list] = {}
        for layer in state.layers.values():
            by_kind.setdefault(kinds_of([on_one_rank(config, layer.spec)])[0].spec, []).append(layer)
        layers = [
            _describe(config, LayerKind(kinds_of([spec])[0].name, len(alike), spec))
            | {
                "rule": rule_text(replace(spec, scores=alike[0].spec.scores)),  # a kind has no scale
                "asked": rule_text(alike[0].asked) if alike[0].compared else None,
                "built": rule_text(alike[0].unmended),
            }
            for spec, alike in by_kind.items()
        ]
    unbuilt = built.failure and f"vLLM cannot build it on this host: {built.failure}"
    unchecked = "; ".join(filter(None, [problem, unbuilt])) or state.unchecked_reason
    # Start-up has already reported a reading problem, and a failure to build may be this host's alone.
    if not (problem or unbuilt):
        refuse(unchecked_problems(unchecked))
    coverage = coverage_of(config, state.layers.values())
    return {
        "architecture": config.model_config.architecture,
        "checked": unchecked is None,
        "unchecked_reason": unchecked,
        "checked_against": coverage.source,
        "compared": list(coverage.compared),
        "not_compared": [*coverage.unread, *coverage.left_to_verify],
        "left_to_verify": list(coverage.left_to_verify),
        "findings": [
            {"name": finding.name, "outcome": finding.outcome.value, "text": finding.text}
            for finding in state.findings
        ],
        "layers": layers,
    }


def _describe(config: Any, kind: Any) -> dict[str, Any]:
    spec = kind.spec
    if spec.num_heads % spec.num_kv_heads:
        raise ValueError(f"{spec.num_kv_heads} KV heads do not divide {spec.num_heads} heads")
    return {
        "name": kind.name,
        "count": kind.count,
        "heads": spec.num_heads,
        "kv_heads": spec.num_kv_heads,
        "head_size": spec.head_size,
        "window": spec.mask.window,
        "chunk": spec.mask.chunk,
        "clamp_spans": spec.mask.clamp_spans,
        "features": [feature.value for feature in Feature if feature in spec.features],
        "rule": rule_text(spec),
        "asked": None,
        "built": None,
        "grids": {} if spec.latent else grids(spec),
    } | _server(config, spec)


def _server(config: Any, spec: LayerSpec) -> dict[str, Any]:
    from vllm_attn_plugin.engine.layers import Selection
    from vllm_attn_plugin.engine.selection.selector import select
    from vllm_attn_plugin.engine.state import forecast_of, state_of

    if spec.latent:
        selection = state_of(config).policy.select_latent(config, spec)
    else:
        selection = forecast_of(config).selections.get(spec) or select(config, spec)
    if settings.backend() == settings.OFF:
        selection = Selection(None, f"{settings.BACKEND_VARIABLE}=off", selection.stock_faults)
    elif selection.kernel and not spec.latent:
        kernel = get_kernel(selection.kernel)
        shape = spec.shape(kernel, state_of(config).policy.device)
        if limit := kernel.unsupported(shape, spec.features):
            fallback = choose_route(kernel, shape, spec.features, settings.strict()).kernel
            reason = f"the {kernel.name} kernel cannot run all of this rule: {limit}"
            selection = replace(selection, kernel=fallback.name, reason=reason)
    fields = dict(vars(selection))
    return {"corrections": fields.pop("mends"), **fields}
