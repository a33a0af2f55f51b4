"""Proves a layer's kernel on the real device before it serves, and replaces it if it is wrong."""

from collections.abc import Iterator
from functools import partial

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.conformance.case import Case
from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.kernels.selection import cache_writer, distrust, route
from vllm_attn_plugin.kernels.self_check.cases import cases_for
from vllm_attn_plugin.kernels.self_check.trial import Caches, Trial
from vllm_attn_plugin.visibility.batch import Batch
from vllm_attn_plugin.visibility.features import Features

_passed: set[tuple] = set()


def self_check(
    kernel: Kernel,
    layer: Layer,
    features: Features,
    *,
    window: int | None = None,
    strict: bool,
    caches: Caches | None = None,
) -> None:
    """Run what `features` can ask of `layer`, once per process. `route` then avoids any kernel that failed.

    An engine passes `caches`, which makes a scratch cache of its own layout. Its batches are then
    imitated too: their lengths and flags lie on the device.
    """
    question = (kernel.name, layer, features, window, strict)
    if question in _passed or not settings.self_check():
        return
    # Hosts build their models under a default device, which may even be `meta`.
    with torch.device("cpu"), torch.no_grad(), torch.autocast(layer.device.type, enabled=False):
        cases = list(cases_for(layer, features, window))
        while failure := next(_failures(kernel, layer, cases, strict, caches), None):
            culprit, fault = failure
            distrust(culprit, layer, f"it failed its self-check on {layer}: {fault}")
    _passed.add(question)


def _failures(
    kernel: Kernel, layer: Layer, cases: list[Case], strict: bool, caches: Caches | None
) -> Iterator[tuple[Kernel, str]]:
    for case in cases:
        runner = route(kernel, layer, layer.features | Batch.of(case.batch).features, strict)
        writer = cache_writer(kernel, layer)
        trial = Trial(case, layer, writer, caches)
        for suspect, test in (
            (writer, trial.wrong_write),
            (runner, partial(trial.wrong_keys, runner)),
            (runner, partial(trial.wrong_numbers, runner)),
        ):
            try:
                fault = test()
            except Exception as error:  # a vendor's operator may raise anything
                fault = f"under the rule '{case.topic}' it raised {type(error).__name__}: {error}"
            if fault:
                yield suspect, fault
