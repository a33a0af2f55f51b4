"""Small cases that other backends have got wrong, with values worked out by hand from the rule.

Unless a test says otherwise q = k = 0 and `v[j]` is j, so a row is the mean position of the keys it sees.
"""

import pytest
import torch

from vllm_attn_plugin import Visibility, attention
from vllm_attn_plugin.checks.case import Case, lay_out
from vllm_attn_plugin.checks.seen_keys import describe_keys, seen_keys
from vllm_attn_plugin.kernels.route import get_kernel

HEAD_SIZE = 64


@pytest.fixture(params=["paged", "packed"])
def attend(request, kernel, device):
    """Strict unless the kernel says that it lacks the case, so a fallback cannot pass for it."""

    def run(batch, values, query=None, keys=None, **options):
        flags = {"softcap": options.get("softcap"), "alibi": "alibi_slopes" in options}
        case = Case("", tuple(batch), layout=request.param, heads=1, kv_heads=1, **flags)
        keys = torch.zeros_like(values) if keys is None else keys
        key, value, table = lay_out(case, keys, values, torch.float16, device, poison=0)
        query = torch.zeros(sum(rule.query_len for rule in batch), 1, HEAD_SIZE) if query is None else query
        strict = case.unsupported(get_kernel(kernel), torch.float16, device) is None
        query = query.to(device, torch.float16)
        return attention(query, key, value, batch, block_table=table, kernel=kernel, strict=strict, **options)

    return run


def filled(*numbers):
    return torch.tensor(numbers, dtype=torch.float32)[:, None, None].repeat(1, 1, HEAD_SIZE)


def means(attend, *batch, **options):
    positions = filled(*(key for rule in batch for key in range(rule.key_len)))
    return attend(batch, positions, **options)[:, 0, 0].tolist()


def seen(attend, *batch):
    """For each sequence, each row's keys in words."""
    grids = seen_keys(lambda values: attend(batch, values), batch, 1, HEAD_SIZE)
    return [list(map(describe_keys, grid)) for grid in grids]


def near(*numbers):
    return pytest.approx(list(numbers), rel=2e-3)


def test_a_span_needs_no_dense_mask_and_leaves_its_neighbour_causal(attend):
    rows = means(attend, Visibility(8, 8, spans=[(3, 6)]), Visibility(8, 8))
    assert [rows[0], rows[3], rows[6], rows[8 + 3]] == near(0, 2.5, 3, 1.5)


def test_rows_before_the_first_key_are_exactly_zero(attend):
    assert attend([Visibility(4, 2)], filled(1, 2))[:, 0, 0].tolist() == [0, 0, 1, 1.5]


def test_soft_cap_is_applied(attend):
    scores = {"query": filled(1), "keys": filled(100, 90), "scale": 1 / HEAD_SIZE}
    assert means(attend, Visibility(1, 2), softcap=50, **scores) == near(0.297)
    assert means(attend, Visibility(1, 2), **scores)[0] < 1e-4


def test_alibi_is_applied(attend):
    assert means(attend, Visibility(1, 3), alibi_slopes=[0.5]) == near(1.320)


@pytest.mark.parametrize("flags", [(True, False), (False, True)])
def test_each_sequence_has_its_own_causal_flag(attend, flags):
    rows = seen(attend, *(Visibility(6, 6, causal=flag, window=2) for flag in flags))
    assert [each[3] for each in rows] == ["2..3" if flag else "2..4" for flag in flags]


@pytest.mark.parametrize("length", [8, 63, 64, 65, 127, 128, 129])
def test_a_window_counts_the_querys_own_token(attend, length):
    prompt_chunk_decode = (Visibility(rows, length, window=4) for rows in (length, 3, 1))
    assert {rows[-1] for rows in seen(attend, *prompt_chunk_decode)} == {f"{length - 4}..{length - 1}"}
    assert means(attend, Visibility(length, length, window=1)) == list(range(length))


def test_an_encoders_window_is_symmetric(attend):
    (rows,) = seen(attend, Visibility(600, 600, causal=False, window=257))
    assert [rows[300], rows[0]] == ["44..556", "0..256"]


def test_a_bidirectional_chunk_looks_ahead_within_its_window(attend):
    (rows,) = seen(attend, Visibility(4, 12, causal=False, window=3))
    assert [rows[0], rows[3]] == ["6..10", "9..11"]


def test_a_span_longer_than_the_window_is_clamped_and_not_discarded(attend):
    (rows,) = seen(attend, Visibility(12, 12, window=4, spans=[(2, 10)], clamp_spans=True))
    assert [rows[2], rows[9], rows[10]] == ["0..9", "6..9", "7..10"]


def test_touching_images_stay_apart(attend):
    (rows,) = seen(attend, Visibility(12, 12, spans=[(3, 7), (7, 10)]))
    assert [rows[3], rows[6], rows[7]] == ["0..6", "0..6", "0..9"]


def test_a_cached_prefix_is_read(attend):
    assert means(attend, Visibility(12, 140))[:1] == near(64)
