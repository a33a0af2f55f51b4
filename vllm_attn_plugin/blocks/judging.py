"""Whether a block's output is as near to the reference's as rounding allows, and where it first is not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

import torch

from vllm_attn_plugin.blocks.record import Record, RecordedBlock

# The engine may be this many times as far from the exact result as the reference is when it rounds alike.
BLOCK_FACTOR, ROW_FACTOR = 3.0, 5.0
# What float32 kernels may lose besides, as on tensor cores. Angles lose more, the farther the position.
FLOOR, FLOOR_PER_POSITION = 2e-3, 1e-7
_FEWEST_ROWS = 6  # of a phase that is judged as a whole


@dataclass(frozen=True)
class BlockResult:
    """Errors are relative to the length of a row of the output. `ok` is None if nothing could be compared."""

    name: str
    ok: bool | None
    error: float | None = None  # of the whole, a phase or a row: whichever is worst for what it is allowed
    allowed: float | None = None
    request: str | None = None
    position: int | None = None  # the first wrong row: a position, or in a tower a patch or frame
    phases: tuple[str, ...] = ()  # in which rows were wrong, that of `position` first
    reached: int = 0  # one more than the last row compared
    is_text: bool = True
    detail: str | None = None
    # Of a block that was compared only in part: where it was not, and why.
    gaps: tuple[str, ...] = ()

    @property
    def excess(self) -> float:
        return 0.0 if self.error is None or not self.allowed else self.error / self.allowed


def judge(
    record: Record,
    block: RecordedBlock,
    rows: torch.Tensor,
    exact: torch.Tensor,
    rounded: torch.Tensor,
    least_noise: float = 0.0,
) -> BlockResult:
    """Judge the engine's output at `rows`, given the reference's, exact and rounded."""
    lengths = exact.norm(dim=1)
    lengths = lengths.clamp(min=max(float(_rms(lengths)), 1e-20))
    errors = ((block.files["output"].read(rows) - exact).norm(dim=1) / lengths).nan_to_num(inf, inf)
    noise = ((rounded - exact).norm(dim=1) / lengths).clamp(min=least_noise)
    floor = FLOOR + FLOOR_PER_POSITION * int(rows.max()) * block.is_text
    phases = [record.phase(row) if block.is_text else "the tower" for row in rows.tolist()]
    each_row = floor + ROW_FACTOR * float(max(noise.max(), 2 * _rms(noise)))
    tests = [(float(errors.max()), each_row, errors > each_row)]
    groups = [torch.tensor([phase == each for each in phases]) for phase in dict.fromkeys(phases)]
    for group in (
        torch.ones_like(rows, dtype=torch.bool),
        *(each for each in groups if each.sum() >= _FEWEST_ROWS),
    ):
        allowed = floor + BLOCK_FACTOR * float(max(_rms(noise[group]), _rms(noise)))
        # Few rows have heavier tails than many.
        allowed *= 1 + 2 / int(group.sum()) ** 0.5
        error = float(_rms(errors[group]))
        tests.append((error, allowed, group & (errors > allowed) & (error > allowed)))
    error, allowed, _ = max(tests, key=lambda test: test[0] / test[1])
    wrong = torch.stack([test[2] for test in tests]).any(0).nonzero().flatten().tolist()
    return BlockResult(
        block.name,
        not wrong,
        error,
        allowed,
        record.topic,
        int(rows[wrong[0]]) if wrong else None,
        tuple(dict.fromkeys(phases[index] for index in wrong)),
        int(rows.max()) + 1,
        block.is_text,
    )


def over_requests(results: Sequence[BlockResult]) -> BlockResult:
    """One block's result. It is wrong if any request shows that, from the earliest position of any."""
    compared = [each for each in results if each.ok is not None]
    if not compared:
        return results[0]
    missed = (f"on {each.request}: {each.detail}" for each in results if each.ok is None)
    worst = replace(
        max(compared, key=lambda each: (not each.ok, each.excess)),
        reached=max(each.reached for each in compared),
        gaps=tuple(dict.fromkeys([*(gap for each in compared for gap in each.gaps), *missed])),
    )
    if not (wrong := sorted((each for each in compared if not each.ok), key=lambda each: each.position or 0)):
        return worst
    phases = tuple(dict.fromkeys(phase for each in wrong for phase in each.phases))
    detail = next(filter(None, (each.detail for each in wrong)), None)
    return replace(worst, position=wrong[0].position, request=wrong[0].request, phases=phases, detail=detail)


def _rms(values: torch.Tensor) -> torch.Tensor:
    return values.square().mean().sqrt()
