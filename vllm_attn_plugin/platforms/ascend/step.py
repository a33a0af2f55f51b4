"""A step under vllm-ascend: what its runner reads from one, and how one is captured in a full graph."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from vllm_attn_plugin.engine.backend.step import Step
from vllm_attn_plugin.kernels.ascend.graphs import GraphLengths, lower_for_graph
from vllm_attn_plugin.kernels.ascend.softcap import Tilings
from vllm_attn_plugin.kernels.ascend.task import Task
from vllm_attn_plugin.kernels.lowering import Lowering
from vllm_attn_plugin.kernels.route import Route
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.spec import MaskRule


@dataclass
class NpuStep(Step):
    decode_rows: int = 1  # a token and its drafts
    graph: "AclGraph | None" = None  # set for the step that is captured
    _captured: dict[tuple, Lowering] = field(default_factory=dict)
    _replay_arguments: dict[GraphLengths, dict[str, Any]] = field(default_factory=dict)

    # vllm-ascend reads these three. It sizes its collectives by `num_actual_tokens`, and fuses a matmul with
    # a collective only if all rows prefill.
    @property
    def num_actual_tokens(self) -> int:
        return self.batch.num_rows

    @property
    def num_decodes(self) -> int:
        return int((self.batch.query_lens <= self.decode_rows).sum())

    @property
    def num_prefills(self) -> int:
        return len(self.batch) - self.num_decodes

    def lowering(
        self, mask: MaskRule, shape: LayerShape, route: Route, others: Iterable[Step] = ()
    ) -> Lowering:
        if self.graph is None:
            return super().lowering(mask, shape, route, others)
        # Lower again for the capture: the work of a warm-up's lowering would be missing from the graph.
        kind = (mask.window, shape, torch.npu.is_current_stream_capturing())  # type: ignore[attr-defined]
        if kind not in self._captured:
            batch = replace(self.batch, window=mask.window)
            self._captured[kind] = lower_for_graph(batch, shape, self.block_table, self.graph)
        return self._captured[kind]

    def replay_arguments(self, lengths: GraphLengths) -> dict[str, Any]:
        """This step's lengths, as arguments for the captured calls of one kind. Made on first use."""
        if (known := self._replay_arguments.get(lengths)) is None:
            query_lens = self.batch.query_lens
            if len(query_lens) > lengths.sequences or (query_lens != lengths.rows).any():
                raise RuntimeError(
                    f"vllm-ascend replayed a graph of {lengths.sequences} sequences of {lengths.rows} rows "
                    f"for a step with {query_lens.tolist()}. Set cudagraph_mode to PIECEWISE."
                )
            known = self._replay_arguments[lengths] = lengths.arguments(self.batch.to_host().key_lens)
        return known


@dataclass(frozen=True, eq=False)
class AclGraph:
    """Registers captured calls with vllm-ascend, which reissues them before each replay. One per builder."""

    layer_name: str  # any of the builder's layers: they share each step
    tilings: Tilings = field(default_factory=dict)

    def launch(self, kind: Hashable, lengths: GraphLengths, task: Task) -> None:
        from vllm_ascend.compilation.updatable_graph import get_capture_resource, register_task

        arguments = task.arguments | {"workspace": get_capture_resource(kind, task.make_workspace)}
        register_task(task.operator, arguments, LengthsProvider(self.layer_name, lengths))


@dataclass(frozen=True, eq=False)  # vllm-ascend fails on two tasks whose providers are equal
class LengthsProvider:
    layer_name: str
    lengths: GraphLengths

    def resolve(self, steps: Mapping[str, NpuStep]) -> dict[str, Any]:
        return steps[self.layer_name].replay_arguments(self.lengths)
