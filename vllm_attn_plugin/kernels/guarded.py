"""Routing by what only a layer's own tensors show, such as their strides."""

from dataclasses import dataclass, field

import torch

from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.route import Cause, Route, RuledOut, choose_route
from vllm_attn_plugin.visibility.device_batch import Batch


def around(route: Route, reason: str) -> Route:
    """`route` chosen again, with the kernel that was asked for ruled out as unsupported for `reason`."""
    faults = (*route.faults, RuledOut(route.asked, route.shape, reason, Cause.UNSUPPORTED))
    return choose_route(route.asked, route.shape, route.features, route.strict, faults)


def lower_guarded(route: Route, batch: Batch, block_table: torch.Tensor | None) -> Lowering:
    """Lower `batch` so that each run falls back if the kernel does not support that run's tensors.

    An engine has no need of this: it checks its tensors once, before it serves.
    """
    lowering = route.lower(batch, route.shape, block_table)
    return Guarded(lowering, route, batch, block_table) if route.kernel.checks_tensors else lowering


@dataclass(frozen=True, eq=False)
class Guarded(Lowering):
    """Runs `usual`, or a fallback if `usual`'s kernel does not support the tensors."""

    usual: Lowering
    route: Route = field(repr=False)
    batch: Batch = field(repr=False)
    block_table: torch.Tensor | None = field(repr=False)
    fallbacks: dict[str, Lowering] = field(default_factory=dict)  # by the reason for each

    def run(self, operands: Operands) -> None:
        query, key, value, _, scoring = operands
        if (reason := self.route.kernel.unsupported_tensors(key, value, scoring.sinks, query.dtype)) is None:
            return self.usual.run(operands)
        if reason not in self.fallbacks:
            self.fallbacks[reason] = around(self.route, reason).lower(
                self.batch, self.route.shape, self.block_table
            )
        return self.fallbacks[reason].run(operands)
