"""The most that a deployment can ask of a layer in one step."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The size of the largest step.

    The defaults are for a caller that cannot know its own limits: past a few tiles and pages, and no more.
    """

    sequences: int = 9
    rows: int = 300  # of all sequences together
    keys: int = 600  # of one sequence
    blocks: int | None = None  # in the cache, where that is known
    # Whether a sequence's packed keys can outnumber its rows. In an encoder they are the same tokens.
    packs_more_keys: bool = False

    def admit(self, lengths: Iterable[tuple[int, int]], block_size: int | None) -> list[tuple[int, int]]:
        """As much of these query and key lengths as one step can hold."""
        admitted: list[tuple[int, int]] = []
        rows_left, blocks_left = self.rows, (self.blocks or 2**31) - 1  # block 0 is never handed out
        for rows, keys in lengths:
            if block_size:
                keys = min(keys, blocks_left * block_size)
            elif not self.packs_more_keys:
                keys = min(keys, rows, rows_left)
            keys = min(keys, self.keys)
            rows = min(rows, keys, rows_left)
            if rows == 0 or len(admitted) == self.sequences:
                break
            admitted.append((rows, keys))
            rows_left -= rows
            blocks_left -= -(-keys // block_size) if block_size else 0
        return admitted
