"""Proves a layer's kernel on the real device before it serves, and routes around it if it is wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.layer_cases import cases_for
from vllm_attn_plugin.checks.trial import Caches, Trial
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.route import Fault, Route, choose_route
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.visibility.batch import HostBatch


@dataclass
class SelfCheck:
    """What one engine has found out about its kernels. Nothing that passed is run twice."""

    faults: tuple[Fault, ...] = ()
    passed: set[tuple] = field(default_factory=set)

    def route(
        self,
        kernel: Kernel,
        spec: LayerSpec,
        device: torch.device,
        strict: bool,
        caches: Caches | None = None,
    ) -> Route:
        """Run all that `spec` can ask, and return a route that avoids any kernel which failed.

        An engine passes `caches`, which makes a scratch cache of its own layout. Its batches are then
        imitated too: their lengths and flags lie on the device.
        """
        shape = spec.shape(kernel, device)
        if settings.self_check():
            # Models are built under a default device, which may even be `meta`.
            with torch.device("cpu"), torch.no_grad(), torch.autocast(device.type, enabled=False):
                while fault := next(self._new_faults(kernel, spec, shape, strict, caches), None):
                    self.faults += (fault,)
        return choose_route(kernel, shape, spec.features, strict, self.faults)

    def _new_faults(
        self, kernel: Kernel, spec: LayerSpec, shape: LayerShape, strict: bool, caches: Caches | None
    ) -> Iterator[Fault]:
        for case in cases_for(spec):
            features = shape.features | HostBatch.of(case.batch).features
            route = choose_route(kernel, shape, features, strict, self.faults)
            if (question := (route.kernel, route.cache_writer, shape, case)) in self.passed:
                continue
            trial = Trial(case, shape, route.cache_writer, caches)
            for suspect, test in (
                (route.cache_writer, trial.wrong_write),
                (route.kernel, partial(trial.wrong_keys, route.kernel)),
                (route.kernel, partial(trial.wrong_numbers, route.kernel)),
            ):
                try:
                    wrong = test()
                except Exception as error:  # a vendor's operator may raise anything
                    wrong = f"under the rule '{case.topic}' it raised {type(error).__name__}: {error}"
                if wrong:
                    yield Fault(suspect, shape, f"it failed its self-check on {shape}: {wrong}")
                    return
            self.passed.add(question)
