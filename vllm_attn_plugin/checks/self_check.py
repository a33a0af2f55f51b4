"""Tests a layer's kernel on the real device before it serves, and falls back if the kernel is wrong."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.case import checked_scoring
from vllm_attn_plugin.checks.kernel_check import Caches, KernelCheck
from vllm_attn_plugin.checks.layer_cases import LayerCase, LayerCases
from vllm_attn_plugin.checks.limits import Limits
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.liveness import require_live
from vllm_attn_plugin.kernels.route import Route, RuledOut, choose_route, warn_once
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.models.spec import LayerSpec, MaskRule
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.features import Feature

# A small window puts both its edges in a small batch.
SMALL_WINDOW = 7
# For the small batches, which every kernel runs, whatever the deployment.
_SMALL_LIMITS = Limits(rows=600, keys=4200)


@dataclass
class SelfCheck:
    """What one engine has found out about its kernels. Nothing that passed is run twice."""

    faults: tuple[RuledOut, ...] = ()
    passed: set[tuple] = field(default_factory=set)
    _settled: set[tuple] = field(default_factory=set)

    def route(
        self,
        kernel: Kernel,
        spec: LayerSpec,
        device: torch.device,
        strict: bool,
        caches: Caches | None = None,
        limits: Limits | None = None,
        served: Scoring | None = None,
    ) -> Route:
        """Self-check all that `spec` can ask for, and return a route that avoids any kernel which failed.

        An engine also passes `caches`, `limits` and `served`, so that the programs checked are the ones that
        will serve. `caches` makes a scratch cache in the engine's layout; `served` is the layer's scoring.
        """
        shape, limits = spec.shape(kernel, device), limits or Limits()
        question = (kernel, spec, device, strict, limits)
        if settings.self_check() and (*question, self.faults) not in self._settled:
            # Models are built under a default device, which may even be `meta`.
            with torch.device("cpu"), torch.no_grad(), torch.autocast(device.type, enabled=False):
                kernel_check = partial(
                    KernelCheck,
                    layer=shape,
                    scoring=checked_scoring(spec.scores, shape, served),
                    caches=caches,
                )
                while fault := next(
                    self._new_faults(kernel, spec, shape, strict, limits, kernel_check), None
                ):
                    self.faults += (fault,)
            self._settled.add((*question, self.faults))
            if limits.blocks:
                release_scratch(device)
        return choose_route(kernel, shape, spec.features, strict, self.faults)

    def _new_faults(
        self,
        kernel: Kernel,
        spec: LayerSpec,
        shape: LayerShape,
        strict: bool,
        limits: Limits,
        check_of: Callable[..., KernelCheck],
    ) -> Iterator[RuledOut]:
        small = list(small_cases(spec.mask, shape.block_size, limits.packs_more_keys))
        for case in dict.fromkeys([*small, *large_cases(spec.mask, shape.block_size, limits)]):
            features = shape.features | HostBatch.of(case.batch).features
            route = choose_route(kernel, shape, features, strict, self.faults)
            question = (route.kernel, route.cache_writer, shape, spec.scores, case)
            if question in self.passed or (case not in small and runs_in_python(route.kernel, shape.device)):
                continue
            kernel_check = check_of(case, writer=route.cache_writer)
            for suspect, test in (
                (route.cache_writer, kernel_check.wrong_write),
                (route.kernel, partial(kernel_check.wrong_result, route.kernel)),
            ):
                try:
                    wrong = test()
                except torch.OutOfMemoryError as error:  # running out of memory is not the kernel's fault
                    require_live(shape.device, error)
                    warn_once(f"The self-check on {shape} left out a case, for want of device memory.")
                    break
                except Exception as error:  # a vendor's operator may raise anything
                    require_live(shape.device, error)
                    wrong = f"under the rule '{case.topic}' it raised {type(error).__name__}: {error}"
                if wrong:
                    yield RuledOut(suspect, shape, f"it failed its self-check on {shape}: {wrong}")
                    return
            else:
                self.passed.add(question)


def release_scratch(device: torch.device) -> None:
    """Return the scratch cache's memory to the device, since the real cache needs the room."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def small_cases(mask: MaskRule, block_size: int | None, packs_more_keys: bool = False) -> Iterator[LayerCase]:
    limits = replace(_SMALL_LIMITS, packs_more_keys=packs_more_keys)
    # Test a span wider than the small window only if the real layer can meet one wider than its window.
    is_wide = mask.clamp_spans or Feature.WIDE_SPANS in mask.features
    narrow = replace(mask, window=mask.window and SMALL_WINDOW, longest_span=15 if is_wide else SMALL_WINDOW)
    yield from LayerCases(narrow, block_size, limits).at_edges()
    if block_size or (mask.window or 0) < 256:  # without pages, a wide window needs as many rows
        yield from LayerCases(mask, block_size, limits).at_window()


def large_cases(mask: MaskRule, block_size: int | None, limits: Limits) -> Iterator[LayerCase]:
    cases = LayerCases(mask, block_size, limits)
    yield from cases.at_window()
    yield from cases.at_limits()


def runs_in_python(kernel: Kernel, device: torch.device) -> bool:
    """Whether `kernel` is plain torch or interpreted Triton on a CPU.

    Such a kernel skips the large cases: it is slow at a deployment's limits, and has no vendor's code.
    """
    return device.type == "cpu" and kernel.name in ("torch", "triton")
