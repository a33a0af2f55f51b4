"""Hopper's tiles and splits in bfloat16, interpreted in float32, with every address checked."""

from dataclasses import replace

import pytest
import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, Inputs, check
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.triton import tuning
from vllm_attn_plugin.visibility.batch import HostBatch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

BATCHES = {
    # Runs of whole tiles that are short, long, and without a masked tile beside them.
    "prompts": (Visibility(40, 200), Visibility(40, 800), Visibility(40, 256, causal=False)),
    "decodes": (Visibility(1, 1), Visibility(1, 65), Visibility(1, 700), Visibility(1, 700, window=100)),
}


@pytest.fixture
def hopper(monkeypatch, retile):
    tiles_for = tuning.tiles_for.__wrapped__
    monkeypatch.setattr(tuning, "card_of", lambda device: tuning.Card("hopper", 132))
    monkeypatch.setattr(tuning, "is_hopper", lambda device: False)  # the interpreter runs no assembly
    monkeypatch.setattr(tuning, "tiles_for", lambda layer: tiles_for(replace(layer, dtype=torch.bfloat16)))
    retile()  # forgets what was made for other tiles


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("head_size", "block_size"), [(64, 64), (128, 16), (136, 64), (200, 64), (256, 64)])
def test_results_and_addresses(hopper, device, batch, head_size, block_size):
    case = Case("", BATCHES[batch], heads=2, kv_heads=1, head_size=head_size, block_size=block_size)
    assert check(case, get_kernel("triton"), torch.float32, device) is None


@pytest.mark.parametrize("shortened", ["key", "out"])
def test_an_access_beyond_a_tensor_is_caught(device, shortened):
    inputs = Inputs.of(case := Case("", (Visibility(3, 128),)), torch.float32, device)
    layer, operands = case.layer(torch.float32, device), inputs.operands()
    lowering = get_kernel("triton").lower(HostBatch.of(case.batch), layer, inputs.block_table)
    with pytest.raises(Exception, match="out of bounds"):
        lowering.run(operands._replace(**{shortened: getattr(operands, shortened)[:-1]}))
