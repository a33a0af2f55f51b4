"""The lowering for vendors' kernels: runs of rows that a causal flag and a window can express."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_attn_plugin.visibility.batch import UNBOUNDED, Bools, HostBatch, Ints, ranges
from vllm_attn_plugin.visibility.features import Feature

# What no piece can express, and why.
NOT_PIECES = {
    Feature.PREFIX: "a vendor's kernel gives each row one range of keys, and a prefix is a second",
    Feature.WIDE_SPANS: "a vendor's window slides with the row, and cannot stop at a span's start",
}


class Band(NamedTuple):
    """A piece's row at bottom-right position `p` sees keys `p - left <= k <= p + right`."""

    left: int | None  # None is unbounded
    right: int | None


CAUSAL = Band(None, 0)
FULL = Band(None, None)


@dataclass(frozen=True)
class Pieces:
    """The pieces that share a band, and so can share a call. In row order, and none is empty.

    Piece `i` is `query_lens[i]` rows of the packed query from `first_row[i]`, over the first
    `key_lens[i]` keys of `sequence[i]`. Only in the `FULL` band can it have more rows than keys.
    """

    band: Band
    sequence: Ints
    first_row: Ints
    query_lens: Ints
    key_lens: Ints

    def __len__(self) -> int:
        return len(self.sequence)

    def __getitem__(self, part: slice | Bools) -> "Pieces":
        columns = (self.sequence, self.first_row, self.query_lens, self.key_lens)
        return Pieces(self.band, *(column[part] for column in columns))

    @property
    def rows(self) -> Ints:
        return ranges(self.first_row, self.query_lens)

    @property
    def positions(self) -> Ints:
        """Each row's position among its piece's keys."""
        return ranges(self.key_lens - self.query_lens, self.query_lens)

    def single_rows(self) -> "Pieces":
        """Each row as a piece that ends at its last key. The band's left edge is the caller's to apply."""
        key_lens = self.key_lens.repeat(self.query_lens)
        if self.band.right is not None:
            key_lens = np.minimum(key_lens, self.positions + self.band.right + 1)
        sequence = self.sequence.repeat(self.query_lens)
        return Pieces(FULL, sequence, self.rows, np.ones_like(key_lens), key_lens)


def to_pieces(batch: HostBatch) -> list[Pieces]:
    """Cut `batch` into pieces, grouped by band. A row that is in no piece sees no key."""
    if unfit := batch.features & NOT_PIECES.keys():
        raise ValueError(f"batch has no pieces: {NOT_PIECES[next(iter(unfit))]}")
    active = (batch.query_lens > 0) & (batch.key_lens > 0)
    span_sequence, _, span_end = batch.spans.T
    first_positions = batch.key_lens - batch.query_lens
    needs_cuts = first_positions < 0
    needs_cuts[span_sequence[span_end > first_positions[span_sequence]]] = True

    found: dict[Band, list[Ints]] = defaultdict(list)
    # Most sequences are one piece, and decoding ones always are: those need no Python loop.
    whole = np.flatnonzero(active & ~needs_cuts)
    columns = np.stack([np.arange(len(batch)), batch.query_starts[:-1], batch.query_lens, batch.key_lens])
    kinds = batch.window[whole] * 2 + batch.causal[whole]
    for kind in np.unique(kinds).tolist():
        found[_plain_band(causal=kind % 2 == 1, window=kind // 2)].append(columns[:, whole[kinds == kind]])

    for sequence in np.flatnonzero(active & needs_cuts).tolist():
        row_of_zero = batch.query_starts[sequence] - first_positions[sequence]
        for band, start, end, key_len in _cut(batch, sequence):
            if start < end:
                found[band].append(np.array([[sequence], [row_of_zero + start], [end - start], [key_len]]))

    tables = {band: np.concatenate(parts, axis=1) for band, parts in found.items()}
    return [Pieces(band, *table[:, table[1].argsort()]) for band, table in tables.items()]


def _plain_band(causal: bool, window: int) -> Band:
    reach = None if window == UNBOUNDED else window - 1
    return Band(reach, 0 if causal else reach)


# A band, the positions [start, end) of its rows (perhaps none), and its number of keys.
_Cut = tuple[Band, int, int, int]


def _cut(batch: HostBatch, sequence: int) -> Iterator[_Cut]:
    key_len, window = int(batch.key_lens[sequence]), int(batch.window[sequence])
    first = key_len - int(batch.query_lens[sequence])
    low, high = np.searchsorted(batch.spans[:, 0], [sequence, sequence + 1])
    spans = [(start, end) for _, start, end in batch.spans[low:high].tolist() if end > first]
    if batch.causal[sequence]:
        yield from _cut_causal(max(first, 0), key_len, window, spans)
    elif window == UNBOUNDED:
        yield FULL, first, key_len, key_len
    else:
        yield from _cut_symmetric(first, key_len, window, spans)


def _cut_causal(position: int, key_len: int, window: int, spans: list[tuple[int, int]]) -> Iterator[_Cut]:
    text = _plain_band(causal=True, window=window)
    for start, end in spans:
        yield text, position, start, start
        yield Band(text.left, None), max(position, start), end, end
        position = end
    yield text, position, key_len, key_len


def _cut_symmetric(position: int, key_len: int, window: int, spans: list[tuple[int, int]]) -> Iterator[_Cut]:
    reach = window - 1

    def plain(start: int, end: int) -> _Cut:
        # These rows see keys past `end`, which moves the bottom-right corner that bands are measured from.
        keys = min(end + reach, key_len)
        return Band(reach + keys - end, reach - keys + end), start, end, keys

    if position < 0:  # Rows before the first key: the window's right edge alone limits them.
        sees_all = min(key_len - reach, 0)
        yield CAUSAL, max(position, -reach), sees_all, sees_all + reach
        yield FULL, max(position, sees_all), 0, key_len
        position = 0
    for start, end in spans:
        # Only rows more than a window from their span's end see further than they would without it.
        start, outrun = max(position, start), end - window
        if start < outrun:
            yield plain(position, start)
            yield Band(reach + window, None), start, outrun, end
            position = outrun
    yield plain(position, key_len)
