"""Each kind of call, captured by vllm-ascend's own graph class and replayed on other lengths."""

from dataclasses import replace

import pytest
import torch
import torch_npu
from vllm_ascend.compilation.updatable_graph import ContextSource, UpdatableGraph

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import FINITE_POISON, Case, Inputs, mismatch
from vllm_attn_plugin.cli.bench.metadata import common_metadata
from vllm_attn_plugin.kernels.ascend.graphs import rewrite_tilings
from vllm_attn_plugin.models.spec import MaskRule
from vllm_attn_plugin.platforms.ascend.step import AclGraph, LengthsProvider, NpuStep

CPU = torch.device("cpu")
SEQUENCES, BLOCKS, LAYER = 4, 8, "layers.0.attn"


class Runner:
    """Two layers in one graph, over buffers that stay in place and vllm-ascend's interleaved cache."""

    def __init__(self, case, rows, window):
        self.case, self.rows, self.window, self.seam = case, rows, window, AclGraph(LAYER)
        dummy = self.inputs([rows] * SEQUENCES)
        pages = torch.zeros(BLOCKS, 2, *dummy.key.shape[1:], dtype=torch.float16)
        self.operands = dummy.operands()._replace(key=pages[:, 0], value=pages[:, 1])
        self.table = torch.zeros(SEQUENCES, 3, dtype=torch.int32)
        step, self.graph = self.step(dummy), UpdatableGraph()
        step.graph, self.batch = self.seam, step.batch
        self.forward(step)
        with torch.npu.graph(self.graph):
            self.forward(step)

    def inputs(self, key_lens):
        batch = tuple(Visibility(self.rows, length, window=self.window) for length in key_lens)
        return Inputs.of(replace(self.case, batch=batch), torch.float16, CPU, FINITE_POISON)

    def step(self, inputs):
        return replace(NpuStep.of(common_metadata(inputs.case.batch, 128, CPU)), block_table=self.table)

    def forward(self, step):
        for _ in range(2):
            shape = self.case.layer(torch.float16, CPU)
            step.lowering(MaskRule(window=self.window), shape, None).run(self.operands)

    def replay(self, key_lens):
        inputs, count = self.inputs(key_lens), len(key_lens)
        for name in ("query", "key", "value"):
            getattr(self.operands, name)[: len(getattr(inputs, name))] = getattr(inputs, name)
        self.table.zero_()[:count, : inputs.block_table.shape[1]] = inputs.block_table
        self.batch.key_lens.zero_()[:count] = torch.tensor(key_lens)
        step = self.step(inputs)
        rewrite_tilings(self.seam.tilings, step.batch)
        tasks = self.graph.resolve_tasks(ContextSource({LAYER: step}))
        self.graph.replay()
        self.graph.update(None, tasks)
        return mismatch(self.operands.out[: count * self.rows], inputs.reference())


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({}, None),
        ({"sinks": True}, 7),
        ({"head_size": 512}, None),
        ({"alibi": True}, None),
        ({"softcap": 2.0}, None),
        ({"softcap": 2.0}, 7),
    ],
    ids=str,
)
def test_a_replay_follows_the_lengths_and_reads_the_cache_in_place(options, window, rows):
    runner = Runner(Case("replay", (), layout="paged", block_size=128, **options), rows, window)
    torch_npu.calls.clear()
    for key_lens in ([130, 5, 260], [3], [128, 129, 9, 40]):
        assert runner.replay(key_lens) is None
    keys = [call.arguments.get("key") or call.arguments["key_cache"] for call in torch_npu.calls]
    assert [each.address for each in keys] == [runner.operands.key.data_ptr()] * 6


@pytest.mark.parametrize("options", [{}, {"head_size": 512}, {"alibi": True}], ids=str)
def test_a_replay_without_new_lengths_is_wrong(monkeypatch, options):
    runner = Runner(Case("replay", (), layout="paged", block_size=128, **options), 1, None)
    monkeypatch.setattr(LengthsProvider, "resolve", lambda provider, steps: {})
    assert "rows are wrong" in runner.replay([130, 5])


def test_a_step_that_the_graph_does_not_fit_is_an_error():
    runner = Runner(Case("replay", (), layout="paged", block_size=128), 1, None)
    runner.rows = 2
    with pytest.raises(RuntimeError, match=r"4 sequences of 1 rows for a step with \[2\]"):
        runner.replay([9])
