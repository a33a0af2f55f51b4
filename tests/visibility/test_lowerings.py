"""Both lowerings say exactly what the dense rule says."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from tests.support.strategies import batches
from vllm_attn_plugin import Visibility
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.intervals import to_intervals
from vllm_attn_plugin.visibility.pieces import CAUSAL, FULL, Band, to_pieces
from vllm_attn_plugin.visibility.reference import dense_mask


def dense_rows(rules):
    width = max(rule.key_len for rule in rules)
    return torch.cat(
        [torch.nn.functional.pad(dense_mask(rule), (0, width - rule.key_len)) for rule in rules]
    ).numpy()


@settings(max_examples=400)
@given(batches())
def test_intervals_hold_exactly_the_visible_keys(rules):
    expected, seen = dense_rows(rules), to_intervals(HostBatch.of(rules))
    key = np.arange(expected.shape[1])
    actual = (key < seen.prefix_end[:, None]) | ((seen.lo[:, None] <= key) & (key < seen.hi[:, None]))
    assert np.array_equal(actual, expected)


@settings(max_examples=200)
@given(batches())
def test_bounds_never_decrease_and_leave_no_gap(rules):
    seen = to_intervals(HostBatch.of(rules))
    neighbours = seen.sequence[1:] == seen.sequence[:-1]
    for bound in (seen.prefix_end, seen.lo, seen.hi):
        assert (np.diff(bound) >= 0)[neighbours].all()
    assert (seen.lo[1:] <= seen.hi[:-1])[neighbours].all()


def test_a_token_that_two_of_an_engines_spans_share_goes_to_the_later():
    lens = np.array([7])
    seen = to_intervals(HostBatch.uniform(lens, lens, causal=True, spans=[(0, 1, 4), (0, 3, 6)]))
    assert seen.hi.tolist() == [1, 4, 4, 6, 6, 6, 7]


@settings(max_examples=600)
@given(batches())
def test_pieces_cover_exactly_the_visible_keys_once(rules):
    rules = [replace(rule, prefix=0) for rule in rules]
    if Feature.WIDE_SPANS in HostBatch.of(rules).features:
        rules = [replace(rule, clamp_spans=True) for rule in rules]
    batch, expected = HostBatch.of(rules), dense_rows(rules)
    covered = np.zeros(expected.shape, int)
    for pieces in to_pieces(batch):
        left, right = (np.inf if reach is None else reach for reach in pieces.band)
        assert min(left, right) >= 0
        assert (np.diff(pieces.rows) > 0).all()
        assert (np.searchsorted(batch.query_starts, pieces.first_row, "right") - 1 == pieces.sequence).all()
        for first, rows, keys in zip(pieces.first_row, pieces.query_lens, pieces.key_lens, strict=True):
            assert rows > 0 and keys > 0 and (rows <= keys or pieces.band == FULL)
            ahead = np.arange(keys) - np.arange(keys - rows, keys)[:, None]
            covered[first : first + rows, :keys] += (-left <= ahead) & (ahead <= right)
    assert np.array_equal(covered, expected)


IMAGES = [(start, start + 4) for start in range(2, 90, 10)]


@pytest.mark.parametrize(
    ("rules", "bands"),
    [
        ([Visibility(9, 9), Visibility(1, 50)], {CAUSAL}),
        ([Visibility(1, 99, spans=IMAGES)], {CAUSAL}),
        ([Visibility(99, 99, spans=IMAGES), Visibility(1, 50)], {CAUSAL, FULL}),
        ([Visibility(99, 99, spans=IMAGES, window=4)], {Band(3, 0), Band(3, None)}),
        ([Visibility(5, 9, window=3), Visibility(5, 9, window=3, causal=False)], {Band(2, 0), Band(2, 2)}),
    ],
)
def test_pieces_of_one_kind_share_a_call(rules, bands):
    assert sorted((pieces.band for pieces in to_pieces(HostBatch.of(rules))), key=str) == sorted(
        bands, key=str
    )


@pytest.mark.parametrize(
    "rule", [Visibility(9, 9, window=2, prefix=3), Visibility(9, 9, window=2, spans=[(1, 4)])]
)
def test_what_no_piece_expresses_is_refused(rule):
    with pytest.raises(ValueError, match="no pieces"):
        to_pieces(HostBatch.of([rule]))
