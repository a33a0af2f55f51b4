"""A caller's batch, checked and lowered once for each kind of tensors that it is run on."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels import arguments
from vllm_attn_plugin.kernels.guarded import lower_guarded
from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.route import choose_route, resolve
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.rule import Visibility, checked_flag


class EagerPlan:
    """What `Plan` and `attention()` do outside `torch.compile`, and their operator does inside it."""

    def __init__(
        self,
        batch: Sequence[Visibility],
        block_table: torch.Tensor | None,
        kernel: str | None,
        strict: bool | None,
    ) -> None:
        self.kernel = _kernel_name(kernel)
        self.strict = settings.strict() if strict is None else checked_flag("strict", strict)
        self.batch = arguments.checked_batch(batch, block_table)
        self.block_table = block_table
        self.lowerings: dict[LayerShape, Lowering] = {}
        self._checked: dict[tuple, Lowering] = {}

    def run(self, query: Any, key: Any, value: Any, out: Any, options: dict[str, Any]) -> torch.Tensor:
        arguments.check_types(query=query, key=key, value=value)
        # Autocast would round the float32 scores.
        if torch.is_grad_enabled() or torch.is_autocast_enabled(query.device.type):
            with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
                return self.run(query, key, value, out, options)

        # All that the checks of the tensors and the lowering depend on.
        kind = (
            *((tensor.shape, tensor.dtype, tensor.device) for tensor in (query, key, value)),
            *(option is None for option in options.values()),
        )
        if (lowering := self._checked.get(kind)) is None:
            arguments.check_tensors(query, key, value, paged=self.block_table is not None)
            arguments.check_fit(self.batch, query, key, self.block_table)
        scoring = arguments.checked_scoring(query, key, **options)
        if out is not None:
            arguments.check_out(out, query, value)
        if lowering is None:
            lowering = self._checked[kind] = self._lowered(LayerShape.of(query, key, value, scoring))

        in_place = out is not None and not arguments.shares_memory(out, query, key, value)
        result = out if in_place else query.new_empty(*query.shape[:2], value.shape[-1])
        lowering.run(Operands(query, key, value, result, scoring))
        return result if out is None or in_place else out.copy_(result)

    def _lowered(self, shape: LayerShape) -> Lowering:
        if shape not in self.lowerings:
            asked = resolve(self.kernel, shape.device, self.strict)
            route = choose_route(asked, shape, shape.features | self.batch.features, self.strict)
            self.lowerings[shape] = lower_guarded(route, self.batch, self.block_table)
        return self.lowerings[shape]


def _kernel_name(kernel: str | None) -> str:
    if kernel is not None:
        return settings.parse_choice(str(kernel), "kernel", (settings.AUTO, *settings.KERNEL_NAMES))
    # `off` concerns the engine: a direct call still needs a kernel.
    return settings.AUTO if (name := settings.backend()) == settings.OFF else name
