"""The pieces on a compiled FlashAttention kernel, against the dense reference."""

from dataclasses import replace

import pytest
import torch

from tests.support.lowering import lowered, result_of
from vllm_attn_plugin.checks.case import Inputs, mismatch, poison_for
from vllm_attn_plugin.checks.catalogue import CASES
from vllm_attn_plugin.kernels.flash_pieces import KERNEL
from vllm_attn_plugin.kernels.shape import dtype_name
from vllm_attn_plugin.visibility.batch import HostBatch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

PACKED = dict.fromkeys(replace(case, layout="packed", block_size=128) for case in CASES)
ACCEPTED = [case for case in PACKED if case.unsupported(KERNEL, torch.float16, torch.device("cpu")) is None]


@pytest.mark.parametrize("dtype", KERNEL.dtypes, ids=dtype_name)
@pytest.mark.parametrize("packed", ACCEPTED, ids=lambda case: case.topic)
def test_catalogue(packed, dtype, device):
    inputs = Inputs.of(packed, dtype, device, poison_for(KERNEL))
    out = result_of(lowered(KERNEL, HostBatch.of(packed.batch), inputs), inputs)
    assert mismatch(out, inputs.reference()) is None
