"""The `torch` kernel's calls for single long decodes, beside the tiles of the rest of their batch."""

import pytest
import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, Inputs, mismatch
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.torch.decodes import Decode
from vllm_attn_plugin.visibility.batch import HostBatch

BATCH = (
    Visibility(3, 400),
    Visibility(1, 301),
    Visibility(0, 9),
    Visibility(1, 700, window=290),
    Visibility(1, 700, window=290, prefix=7),  # two ranges of keys
    Visibility(1, 20),
    Visibility(1, 333, causal=False, prefix=7),
)


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "packed", "scale": -0.1},
        {"layout": "head-major", "block_size": 16, "value_size": 64},
        {"layout": "interleaved", "block_size": 48, "fp8": torch.float8_e4m3fn},
    ],
    ids=str,
)
def test_a_long_decode_reads_its_own_keys(options):
    case, cpu = Case("", BATCH, heads=32, head_size=128, **options), torch.device("cpu")
    inputs = Inputs.of(case, torch.float32, cpu)
    lowering = get_kernel("torch").lower(
        HostBatch.of(BATCH), case.layer(torch.float32, cpu), inputs.block_table
    )
    assert [each.row for each in lowering.untiled if isinstance(each, Decode)] == [3, 4, 7]
    lowering.run(operands := inputs.operands())
    assert mismatch(operands.out, inputs.reference()) is None
