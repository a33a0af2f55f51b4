"""Tests real layers on any backend: which keys each row sees, and with what weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig, set_current_vllm_config

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.checks.layer_cases import LayerCase, LayerCases
from vllm_attn_plugin.checks.route_table import Verdict
from vllm_attn_plugin.checks.rule_check import RuleCheck, Wrong, WrongKeys, WrongNumbers
from vllm_attn_plugin.engine.backend_names import ENGINE_KERNELS
from vllm_attn_plugin.engine.layers import BuiltLayer
from vllm_attn_plugin.engine.limits import limits_of
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.probe.latent_probe import LatentProbe
from vllm_attn_plugin.engine.probe.probe_steps import NotProbedError, ProbeSteps
from vllm_attn_plugin.engine.probe.probed_layer import ProbedLayer
from vllm_attn_plugin.engine.refusals import refusal, refuse
from vllm_attn_plugin.engine.selection.untested import unproven
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.kernels.latent.kernels import LATENT_KERNELS
from vllm_attn_plugin.kernels.liveness import require_live
from vllm_attn_plugin.kernels.shape import FP8_DTYPES
from vllm_attn_plugin.models.spec import Direction, LayerSpec
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.rule import Visibility

# Loose, because with an fp8 cache some backends multiply in fp8 too.
FP8_TOLERANCE = 0.25


class Probed(NamedTuple):
    layer: str
    verdict: Verdict
    text: str = ""  # what is wrong, or why it was not run, or what a pass showed


def probe_model(worker: Any) -> list[Probed]:
    """Probe every layer against what the model asks for, and the first of each kind up to the limits.

    Run it through `collective_rpc`, before the engine's first request.
    """
    results, kinds = [], set()
    for name, built in state_of(worker.vllm_config).layers.items():
        kind = (built.asked, built.spec, built.selection, built.drafter)
        results.append(_probe(worker, name, built.asked, to_limits=kind not in kinds))
        kinds.add(kind)
    return results


def probe_before_serving(worker: Any) -> None:
    """Probe one layer of each kind, record each layer's verdict, and refuse those that are wrong."""
    config, state = worker.vllm_config, state_of(worker.vllm_config)
    results, problems = dict[tuple, Probed](), list[Exception]()
    for name, built in state.layers.items():
        if not _is_probed(config, built):
            continue
        backend = getattr(config.compilation_config.static_forward_context[name], "attn_backend", None)
        if (kind := (built.spec, built.selection, built.drafter, backend)) not in results:
            # The self-check has already taken our own kernels to the limits.
            results[kind] = _probe(worker, name, built.spec, to_limits=built.selection.kernel is None)
            problems += _problems(config, built, results[kind])
        state.probed[name] = results[kind].verdict
    refuse(problems)


def _is_probed(config: VllmConfig, built: BuiltLayer) -> bool:
    selection, policy = built.selection, state_of(config).policy
    if built.spec.latent:  # `verify` also probes the vendors' latent kernels
        return selection.is_ours
    # The probe would only find a fault that is knowingly left: the user skips its mend, or it is a drafter's.
    is_left = len(selection.mends) < len(selection.stock_faults) or any(map(settings.skips, selection.mends))
    if is_left and selection.kernel is None:
        return False
    on_untested_release = built.mends and releases.untested(*policy.packages)
    return bool(policy.probes_stock_layers or selection.is_ours or on_untested_release)


def _problems(config: VllmConfig, built: BuiltLayer, result: Probed) -> Iterator[Exception]:
    selection, spec = built.selection, built.spec
    server = f"the {selection.kernel} kernel" if selection.kernel else "the stock backend"
    mended = f" as mended by {' and '.join(selection.mends)}" * bool(selection.mends)
    subject = f"{result.layer}, on {server}{mended},"
    is_plain = spec.features <= {Feature.CAUSAL, Feature.FP8} and spec.mask.chunk is None
    needs_proof = result.verdict is Verdict.FAILED or (result.verdict is Verdict.NOT_RUN and not is_plain)
    is_changed = (selection.is_ours or built.mends) and not built.drafter
    if needs_proof and is_changed and not (mended and result.verdict is Verdict.FAILED):
        unproved = list(unproven(config, f"{result.layer} ({result.text})", state_of(config).policy.packages))
        if unproved and not settings.skips(releases.REFUSAL):
            yield from unproved
            return
    if result.verdict is Verdict.NOT_RUN:
        logger.warning("vllm-attn-plugin: %s was not probed, because %s.", subject, result.text)
    elif result.verdict is Verdict.FAILED and built.drafter and not mended:  # the model verifies each draft
        logger.warning("vllm-attn-plugin: the drafter's %s is wrong: %s.", subject, result.text)
    elif result.verdict is Verdict.FAILED:
        problem = RuntimeError(f"{subject} is wrong: {result.text}. {_cure(config, built)}.")
        yield refusal("correction_probe" if mended else "wrong_layer", problem)


def _cure(config: VllmConfig, built: BuiltLayer) -> str:
    policy, selection = state_of(config).policy, built.selection
    kernels = LATENT_KERNELS if built.spec.latent else ENGINE_KERNELS
    others = [name for name in kernels if name != selection.kernel and not policy.unavailable(name)]
    cure = (
        f"Set {settings.BACKEND_VARIABLE} to {' or '.join(others)}"
        if others
        else "Try another release of vLLM"
    )
    if selection.mends:
        return (
            "If `vllm-attn verify --model MODEL --stock` passes, this release needs no mend: set "
            f"{settings.SKIP_VARIABLE}={','.join(selection.mends)}. Otherwise {cure[0].lower()}{cure[1:]}"
        )
    return f"{cure}, and report it with the file that `vllm-attn verify --model MODEL` writes"


def _probe(worker: Any, name: str, wanted: LayerSpec, to_limits: bool) -> Probed:
    config, is_at_limits = worker.vllm_config, False
    layer = ProbedLayer(ProbeSteps(worker.model_runner, config), name, state_of(config).layers[name].spec)
    try:
        with torch.inference_mode(), set_current_vllm_config(config):
            if wanted.latent:
                fault, shown = LatentProbe(layer.steps, name, wanted).run()
                return Probed(name, Verdict.FAILED if fault else Verdict.PASSED, fault or shown)
            layer.check_reachable()
            cases = _layer_cases(layer, wanted)
            wrong = _first_wrong(layer, wanted, _near_edges(layer, cases))
            if not wrong and layer.stores_padding():
                wrong = WrongNumbers("its cache write stores a step's padding, whose slot is -1")
            if to_limits and not wrong:
                is_at_limits = True
                wrong = _first_wrong(layer, wanted, cases.at_limits())
    except NotProbedError as error:
        return Probed(name, Verdict.NOT_RUN, str(error))
    except Exception as error:  # a backend may raise anything
        require_live(worker.device, error)
        logger.debug("vllm-attn-plugin: probing %s failed.", name, exc_info=True)
        # Our made-up step may be to blame, unless smaller ones of its sort have just passed.
        if is_at_limits and "memory" not in f"{type(error).__name__} {error}".lower():
            return Probed(
                name, Verdict.FAILED, f"a step within its limits raised {type(error).__name__}: {error}"
            )
        return Probed(name, Verdict.NOT_RUN, f"the probe's step raised {type(error).__name__}: {error}")
    return (
        Probed(name, Verdict.FAILED, _in_words(wrong, wanted.mask.chunk))
        if wrong
        else Probed(name, Verdict.PASSED)
    )


def _first_wrong(layer: ProbedLayer, wanted: LayerSpec, cases: Iterator[LayerCase]) -> Wrong | None:
    scoring, shape = layer.scoring(wanted.scores), layer.shape
    tolerance = FP8_TOLERANCE if shape.kv_dtype in FP8_DTYPES else 0.0
    for case in cases:
        rules = tuple(part for rule in case.batch for part in _chunks(rule, wanted.mask.chunk))
        with layer.running(case.batch, case.blocks) as attend:
            if wrong := RuleCheck(attend, rules, shape, scoring, tolerance).wrong(case.large_scores):
                return wrong
    return None


def _layer_cases(layer: ProbedLayer, wanted: LayerSpec) -> LayerCases:
    mask = wanted.mask
    if mask.bidirectional_prompt and not mask.spans:  # then a step is whole prompts and single rows
        mask = replace(mask, direction=Direction.BIDIRECTIONAL)
    block_size = layer.shape.block_size if wanted.cached else None
    return LayerCases(mask, block_size, limits_of(layer.steps.config, layer.blocks))


def _near_edges(layer: ProbedLayer, cases: LayerCases) -> Iterator[LayerCase]:
    mask = cases.mask
    yield from cases.at_edges()
    yield from cases.at_window()
    # A window that the model does not ask for, and the end of a chunk, are edges too.
    for edge in {layer.spec.mask.window, mask.chunk} - {None, mask.window}:
        for case in replace(cases, mask=replace(mask, window=edge)).at_window():
            yield case._replace(batch=tuple(replace(rule, window=mask.window) for rule in case.batch))


def _chunks(rule: Visibility, chunk: int | None) -> Iterator[Visibility]:
    """Split a sequence into one for each chunk. Rows and keys keep their places in the packed tensors."""
    if chunk is None:
        yield rule
        return
    first_row = rule.key_len - rule.query_len
    for start in range(0, rule.key_len, chunk):
        end = min(start + chunk, rule.key_len)
        yield replace(rule, query_len=max(end - max(start, first_row), 0), key_len=end - start, spans=())


def _in_words(wrong: Wrong, chunk: int | None) -> str:
    if not isinstance(wrong, WrongKeys):
        return wrong.text
    counted = f", counting within each chunk of {chunk}" if chunk else ""
    return f"row {wrong.position} saw keys {wrong.seen}; the model asks for {wrong.wanted}{counted}"
