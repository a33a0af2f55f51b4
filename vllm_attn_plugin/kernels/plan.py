"""A caller's batch, checked and lowered once for each kind of tensors that it is run on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels import arguments
from vllm_attn_plugin.kernels.arguments import Options
from vllm_attn_plugin.kernels.guarded import lower_guarded
from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.route import choose_route, resolve
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.visibility.rule import Visibility, checked_flag


class _Checked(NamedTuple):
    """What holds for every run on one kind of tensors."""

    lowering: Lowering
    out_shape: tuple[int, ...]
    scoring: Scoring  # from the first run, and reused by later runs that give no options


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
        self.strict = _is_strict(strict)
        self.batch = arguments.checked_batch(batch, block_table)
        self.block_table = block_table
        self.lowerings: dict[LayerShape, Lowering] = {}
        self._checked: dict[tuple, _Checked] = {}

    def __getstate__(self) -> dict[str, Any]:
        """The state to pickle, less the lowerings, which belong to this process's devices and streams."""
        return vars(self) | {"lowerings": {}, "_checked": {}}

    def run(self, query: Any, key: Any, value: Any, out: Any, options: Options) -> torch.Tensor:
        arguments.check_types(query=query, key=key, value=value)
        device = query.device
        # Autocast would round the float32 scores.
        if torch.is_autocast_enabled(device.type):
            with torch.autocast(device.type, enabled=False):
                return self.run(query, key, value, out, options)
        if torch.is_grad_enabled() and _has_gradient(query, key, value, out, *options):
            with torch.no_grad():
                return self.run(query, key, value, out, options)

        # `kind` holds everything that the tensors' checks and the lowering depend on.
        given = tuple([option is not None for option in options])
        kind: tuple = (query.shape, query.dtype, device, key.shape, key.dtype, key.device, given)
        kind += (value.shape, value.dtype, value.device)
        if (known := self._checked.get(kind)) is None:
            arguments.check_tensors(query, key, value, paged=self.block_table is not None)
            arguments.check_fit(self.batch, query, key, self.block_table)
        scoring = (
            arguments.checked_scoring(query, key, options) if known is None or any(given) else known.scoring
        )
        if known is None:
            lowering = self._lowered(LayerShape.of(query, key, value, scoring))
            known = self._checked[kind] = _Checked(lowering, (*query.shape[:2], value.shape[-1]), scoring)
        if out is not None:
            arguments.check_out(out, query, known.out_shape)

        inputs = (query, key, value, scoring.sinks, scoring.alibi_slopes)
        in_place = out is not None and not arguments.shares_memory(out, inputs)
        result = out if in_place else query.new_empty(known.out_shape)
        known.lowering.run(Operands(query, key, value, result, scoring))
        return result if out is None or in_place else out.copy_(result)

    def _lowered(self, shape: LayerShape) -> Lowering:
        if shape not in self.lowerings:
            asked = resolve(self.kernel, shape.device, self.strict)
            route = choose_route(asked, shape, shape.features | self.batch.features, self.strict)
            self.lowerings[shape] = lower_guarded(route, self.batch, self.block_table)
        return self.lowerings[shape]


def _has_gradient(*given: Any) -> bool:
    return any([each is not None and getattr(each, "requires_grad", False) for each in given])  # noqa: C419 (quicker)


def _is_strict(strict: bool | None) -> bool:
    return settings.strict() if strict is None else checked_flag("strict", strict)


def _kernel_name(kernel: str | None) -> str:
    if kernel is not None:
        return settings.parse_choice(str(kernel), "kernel", (settings.AUTO, *settings.KERNEL_NAMES))
    # `off` concerns the engine: a direct call still needs a kernel.
    return settings.AUTO if (name := settings.backend()) == settings.OFF else name
