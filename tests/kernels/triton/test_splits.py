"""The device decides whether to split a sequence's keys, and merges the parts in the same launch."""

from dataclasses import replace

import pytest
import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, Inputs, mismatch
from vllm_attn_plugin.kernels.triton.launch import Launches
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.device_batch import DeviceBatch


def lowered_for_a_long_context(rule, device, **options):
    case = Case("", (rule,), kv_heads=1, **options)
    inputs = Inputs.of(case, torch.float16, device)
    batch = replace(DeviceBatch.of(HostBatch.of(case.batch), device), most_keys=32768)
    lowering = Launches.of(batch, case.layer(torch.float16, device), inputs.block_table)
    assert lowering.grids[0][0].splits > 1
    return inputs, lowering


def is_right(inputs, lowering):
    lowering.run(operands := inputs.operands())
    return mismatch(operands.out, inputs.reference()) is None


@pytest.mark.parametrize(("keys", "splits"), [(60, False), (1100, True)])
def test_only_a_long_sequence_is_split(device, keys, splits):
    inputs, lowering = lowered_for_a_long_context(Visibility(1, keys), device)
    lowering.arrivals.fill_(1000)  # no program will now find itself the last to arrive
    assert is_right(inputs, lowering) != splits


@pytest.mark.parametrize(("rows", "heads"), [(1, 4), (3, 5), (1, 64), (40, 3)])
def test_a_lowering_that_splits_can_run_again(device, rows, heads):
    inputs, lowering = lowered_for_a_long_context(Visibility(rows, 1300), device, heads=heads, sinks=True)
    assert is_right(inputs, lowering)
    assert not lowering.arrivals.any()
    assert is_right(inputs, lowering)


def test_another_stream_counts_its_own_arrivals(device):
    inputs, lowering = lowered_for_a_long_context(Visibility(1, 1100), device)
    lowering.arrivals.fill_(1000)
    assert is_right(inputs, replace(lowering, queue=lowering.queue._replace(stream=-1)))
