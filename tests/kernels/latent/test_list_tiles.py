"""Each tile that a card is given: interpreted with every address checked, and compiled on the card."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from vllm_attn_plugin.checks.latent_cases import LATENT_CASES
from vllm_attn_plugin.checks.latent_shape import LatentShape
from vllm_attn_plugin.kernels.latent import in_torch, list_launch
from vllm_attn_plugin.kernels.latent.list_tiles import list_tiles
from vllm_attn_plugin.kernels.triton import tuning

LAYERS = (
    ("hopper", "intel", "unmeasured"),
    (16, 32, 64, 128),
    (torch.bfloat16, torch.float16),
    (False, True),
)
TILES = {
    f"{family}-{'-'.join(str(int(each)) for each in tile[:-1])}": tile
    for family, *layer in product(*LAYERS)
    for tile in list_tiles(family, *layer)
}
# One for each kind of source. Their heads leave a tile's last rows empty.
CASES = {
    case.name: replace(case, heads=3, positions=case.positions[-2:])
    for case in LATENT_CASES
    if case.name in ("a packed range", "a list", "packed groups")
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tile", TILES)
def test_results_and_addresses(tile, case, device, monkeypatch):
    # Enough compute units that each list is split.
    monkeypatch.setattr(tuning, "card_of", lambda device: tuning.Card("interpreter", 8))
    assert CASES[case].error(partial(list_launch.attend, tile=TILES[tile]), torch.float32, device) < 1


COMPILED = (
    "a range",
    "an fp8 range",
    "a list",
    "a packed list",
    "chosen groups",
    "packed groups",
    "huge scores",
)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(
    "case", [each for each in LATENT_CASES if each.name in COMPILED], ids=lambda case: case.name
)
@pytest.mark.parametrize("heads", LAYERS[1])
@pytest.mark.parametrize("dtype", LAYERS[2], ids=str)
def test_each_program_as_it_is_compiled(case, heads, dtype, device):
    """A step picks one tile, and a compiler can build another wrongly."""
    is_fp8, case = case.fp8 or bool(case.form.value), replace(case, heads=heads)
    for tile in set(list_tiles(tuning.card_of(device).family, heads, dtype, is_fp8)):
        assert case.error(partial(list_launch.attend, tile=tile), dtype, device) < 1, tile


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("family", ["mla", "sparse", "v4"])
@pytest.mark.parametrize("rows", [1, 16])
def test_a_graph_replays_on_other_lists_and_lengths(family, rows, device):
    call = LatentShape(family, rows, 2048, heads=64, context=8192).call(device)
    list_launch.attend(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = list_launch.attend(call)
    _, lists, lengths = call.sources[0][:3]
    lists.copy_(lists.flip(1))
    if lengths is None:
        lists[:, 70:] = -1
    else:
        lengths.fill_(70)
    graph.replay()
    torch.testing.assert_close(out, in_torch.attend(call), rtol=0, atol=0.02)
