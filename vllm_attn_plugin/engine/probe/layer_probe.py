"""Tests real layers on any backend: which keys each row sees, and with what weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.config import set_current_vllm_config

from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.layer_cases import LayerCase, LayerCases
from vllm_attn_plugin.checks.route_table import Verdict
from vllm_attn_plugin.checks.rule_check import RuleCheck, Wrong, WrongKeys
from vllm_attn_plugin.engine.limits import limits_of
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.probe.probe_steps import NotProbedError, ProbeSteps
from vllm_attn_plugin.engine.probe.probed_layer import ProbedLayer
from vllm_attn_plugin.engine.refusals import refusal, refuse
from vllm_attn_plugin.engine.selection.untested import unproven
from vllm_attn_plugin.engine.state import state_of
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
    text: str = ""  # what is wrong, or why it was not run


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


def probe_mended_layers(worker: Any) -> None:
    """Probe each kind of mended stock layer: if the vendor has fixed the fault, our mend may now break it."""
    state, results = state_of(worker.vllm_config), dict[tuple, Probed]()
    for name, built in state.layers.items():
        selection = built.selection
        # Skip a layer with a fault that is knowingly left, as the probe would fail: the user skips its mend,
        # or it is a drafter's.
        if not selection.mends or len(selection.mends) < len(selection.stock_faults):
            continue
        if any(map(settings.skips, selection.mends)):
            continue
        if (kind := (built.spec, selection, built.drafter)) not in results:
            results[kind] = _probe(worker, name, built.spec, to_limits=False)
        if (verdict := results[kind].verdict) is not Verdict.NOT_RUN:
            state.probed[name] = verdict is Verdict.PASSED
    refuse(
        problem for (_, selection, _), each in results.items() for problem in _problems(each, selection.mends)
    )


def probe_on_untested_release(worker: Any) -> None:
    """Probe each kind of layer that we replace or mend, unless `probe_mended_layers` has."""
    config, state = worker.vllm_config, state_of(worker.vllm_config)
    results, problems = dict[tuple, Probed](), list[Exception]()
    for name, built in state.layers.items():
        selection, spec = built.selection, built.spec
        is_ours = selection.is_ours or built.mends
        if not is_ours or built.drafter or name in state.probed or (spec, selection) in results:
            continue
        result = results[spec, selection] = _probe(worker, name, spec, to_limits=False)
        is_plain = spec.features <= {Feature.CAUSAL, Feature.FP8} and spec.mask.chunk is None
        if result.verdict is Verdict.FAILED or (result.verdict is Verdict.NOT_RUN and not is_plain):
            problems += unproven(config, f"{name} ({result.text})", state.policy.packages)
        elif result.verdict is Verdict.NOT_RUN:
            logger.warning("vllm-attn-plugin: %s was not probed, because %s.", name, result.text)
    refuse(problems)


def _problems(result: Probed, mends: tuple[str, ...]) -> Iterator[Exception]:
    subject = f"{result.layer}, on the stock backend as mended by {' and '.join(mends)},"
    if result.verdict is Verdict.FAILED:
        cure = (
            f"If `vllm-attn verify --model MODEL --stock` passes, this release needs no mend: set "
            f"{settings.SKIP_VARIABLE}={','.join(mends)}. "
            f"Otherwise name a kernel in {settings.BACKEND_VARIABLE}."
        )
        yield refusal("correction_probe", RuntimeError(f"{subject} is wrong: {result.text}. {cure}"))
    elif result.verdict is Verdict.NOT_RUN:
        logger.warning("vllm-attn-plugin: %s was not probed, because %s.", subject, result.text)


def _probe(worker: Any, name: str, wanted: LayerSpec, to_limits: bool) -> Probed:
    config = worker.vllm_config
    layer = ProbedLayer(ProbeSteps(worker.model_runner, config), name, state_of(config).layers[name].spec)
    try:
        with torch.inference_mode(), set_current_vllm_config(config):
            layer.check_reachable()
            scoring, shape, chunk = layer.scoring(wanted.scores), layer.shape, wanted.mask.chunk
            tolerance = FP8_TOLERANCE if shape.kv_dtype in FP8_DTYPES else 0.0
            for case in _cases(layer, wanted, to_limits):
                rules = tuple(part for rule in case.batch for part in _chunks(rule, chunk))
                with layer.running(case.batch, case.blocks) as attend:
                    wrong = RuleCheck(attend, rules, shape, scoring, tolerance).wrong(case.large_scores)
                if wrong:
                    return Probed(name, Verdict.FAILED, _in_words(wrong, chunk))
    except NotProbedError as error:
        return Probed(name, Verdict.NOT_RUN, str(error))
    except Exception as error:  # a backend may raise anything, and our made-up step may be to blame
        require_live(worker.device, error)
        logger.debug("vllm-attn-plugin: probing %s failed.", name, exc_info=True)
        return Probed(name, Verdict.NOT_RUN, f"the probe's step raised {type(error).__name__}: {error}")
    return Probed(name, Verdict.PASSED)


def _cases(layer: ProbedLayer, wanted: LayerSpec, to_limits: bool) -> Iterator[LayerCase]:
    mask = wanted.mask
    if mask.bidirectional_prompt and not mask.spans:  # then a step is whole prompts and single rows
        mask = replace(mask, direction=Direction.BIDIRECTIONAL)
    block_size = layer.shape.block_size if wanted.cached else None
    cases = LayerCases(mask, block_size, limits_of(layer.steps.config, layer.blocks))
    yield from cases.at_edges()
    yield from cases.at_window()
    # A window that the model does not ask for, and the end of a chunk, are edges too.
    for edge in {layer.spec.mask.window, mask.chunk} - {None, mask.window}:
        for case in replace(cases, mask=replace(mask, window=edge)).at_window():
            yield case._replace(batch=tuple(replace(rule, window=mask.window) for rule in case.batch))
    if to_limits:
        yield from cases.at_limits()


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
