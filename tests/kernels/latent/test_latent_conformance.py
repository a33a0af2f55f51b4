from dataclasses import replace
from functools import partial

import pytest
import torch

from vllm_attn_plugin.checks.latent_cases import LATENT_CASES
from vllm_attn_plugin.kernels.latent import in_torch, list_launch
from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed
from vllm_attn_plugin.kernels.latent.formats import CacheFormat, read_vectors, write_vectors
from vllm_attn_plugin.kernels.latent.list_tiles import ListTile
from vllm_attn_plugin.visibility.latent import LatentRule

KERNELS = {"torch": in_torch.attend, "triton": list_launch.attend}
DTYPES = [torch.float32, torch.bfloat16 if torch.cuda.is_available() else torch.float16]
SHAPES = {
    "keys lead": ListTile(16, 64, 4, 2, keys_lead=True, part_width=64),
    "unchained": ListTile(64, 32, 8, 2, unchained=True, part_width=256),
    "sliced": ListTile(16, 64, 4, 1, programs_per_unit=8, step_width=64, part_width=256),
}
every_case = pytest.mark.parametrize("case", LATENT_CASES, ids=lambda case: case.name)


@every_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_each_case(name, case, dtype, device):
    assert case.error(KERNELS[name], dtype, device) < 1


@pytest.mark.parametrize("case", [LATENT_CASES[each] for each in (1, 3, 9, 13)], ids=lambda case: case.name)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_the_program(shape, case, device):
    assert case.error(partial(list_launch.attend, tile=SHAPES[shape]), DTYPES[1], device) < 1


@every_case
def test_one_key_fewer_fails(case, device):
    case = replace(case, gain=2)

    def attend(call):
        first, *others = call.sources
        shorter = first._replace(lengths=first.lengths - (2 if hasattr(first, "slots") else 1))
        return in_torch.attend(replace(call, sources=(shorter, *others)))

    assert case.error(attend, torch.float32, device) > 10


@pytest.mark.parametrize("name", KERNELS)
def test_a_list_needs_no_length_and_a_slot_outside_the_cache_is_padding(name, device):
    random = torch.Generator().manual_seed(0)
    cache, query = (torch.randn(*size, 32, generator=random).to(device) for size in ((2, 16), (3, 4)))
    slots = torch.full((3, 2500), -1, dtype=torch.int32, device=device)
    slots[0, :3], slots[1, 2499], slots[2, 70] = torch.tensor([31, 32, 2**31 - 1]), 5, 32
    out = KERNELS[name](LatentCall(query, (Listed(cache, slots),), 1.0, 32))
    expected = torch.stack([cache[1, 15], cache[0, 5], 0 * cache[0, 0]])
    torch.testing.assert_close(out, expected[:, None].expand_as(out))


def test_the_rule():
    assert LatentRule(512, 1).tokens(1900, 128) == range(1773, 1901)
    assert LatentRule(top_k=2).tokens(5, chosen=[6, 5, -1]) == [5]
    assert [len(LatentRule(ratio=128).groups(row)) for row in (126, 127, 255)] == [0, 1, 2]
    assert LatentRule(2, 4).groups(10, [1, 2]) == [1]


@pytest.mark.parametrize(("form", "width"), [(CacheFormat.PACKED, 576), (CacheFormat.PACKED_V4, 512)])
def test_a_packed_cache_keeps_its_vectors_to_three_bits(form, width):
    cache, slots = torch.zeros(3, 4, form.value, dtype=torch.uint8), torch.tensor([9, -1, 4])
    vectors = torch.randn(3, width, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[100], [1], [0.1]]
    )
    write_vectors(cache, slots, vectors)
    torch.testing.assert_close(read_vectors(cache, slots[::2]), vectors[::2], rtol=2**-4, atol=1e-2)
    assert not read_vectors(cache, torch.tensor([0, 11])).any()


def test_v4s_format_is_the_one_that_vllm_reads(device):
    pytest.importorskip("vllm")
    from tests.support.layers import on_real_triton

    theirs = on_real_triton("vllm.models.deepseek_v4.xpu.xpu_sparse_decode_fp8")
    cache = torch.zeros(3, 4, 584, dtype=torch.uint8, device=device)
    slots = torch.tensor([9, 4], dtype=torch.int32, device=device)
    write_vectors(cache, slots, torch.randn(2, 512, generator=torch.Generator().manual_seed(0)).to(device))
    out = torch.empty(2, 512, dtype=torch.bfloat16, device=device)
    theirs.dequant_gather_slots(out, cache, slots, 4)
    torch.testing.assert_close(out.float(), read_vectors(cache, slots), rtol=0, atol=1e-3)


@pytest.mark.parametrize("case", [LATENT_CASES[each] for each in (0, 11, 14)], ids=lambda case: case.name)
def test_a_steady_reference_score_gives_way_to_huge_scores(case, device):
    tile = ListTile(16, 16, 4, 1, programs_per_unit=8, steady=True)
    assert case.error(partial(list_launch.attend, tile=tile), torch.float32, device) < 1
