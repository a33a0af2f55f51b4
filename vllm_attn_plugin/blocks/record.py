"""What the engine's attention blocks were given, and gave, in one request. The rows are kept in files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

PREFILL, LATER_CHUNK, CACHED_PREFIX, DECODE = "prefill", "a later chunk", "a cached prefix", "decode"


@dataclass
class RowFile:
    """A matrix on disk, of which any rows can be written or read without holding the rest."""

    path: Path
    width: int
    dtype: torch.dtype
    count: int = 0

    def write(self, start: int, rows: torch.Tensor) -> None:
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(start * self.width * self.dtype.itemsize)
            file.write(rows.to("cpu", self.dtype).contiguous().view(torch.uint8).numpy().data)
        self.count = max(self.count, start + len(rows))

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        """These rows, in float32."""
        matrix = torch.from_file(str(self.path), size=self.count * self.width, dtype=self.dtype)
        return matrix.view(self.count, self.width)[rows].float()


@dataclass
class RecordedBlock:
    name: str  # the engine's
    is_text: bool  # its rows are the request's positions. A tower's are patches or frames
    call: int = 0  # some models run a block several times in a step
    files: dict[str, RowFile] = field(
        default_factory=dict
    )  # "input", "output", and for cross attention "keys"
    cache_dtype: torch.dtype | None = None  # if the cache is less exact than the model
    cache_scales: tuple[float, float] = (1.0, 1.0)
    first_nan: dict[str, int] = field(default_factory=dict)  # in each file, the first row that is not finite
    problem: str | None = None  # why it could not be recorded


class RecordedStep(NamedTuple):
    start: int
    rows: int


@dataclass
class Record:
    topic: str
    prompt_length: int
    steps: list[RecordedStep]
    blocks: list[RecordedBlock]  # in the order in which they ran
    inputs: dict[str, torch.Tensor]  # for the reference: the tokens that the engine ran, and any media

    @property
    def length(self) -> int:
        return self.inputs["input_ids"].shape[1]

    def phase(self, position: int) -> str:
        if position >= self.prompt_length:
            return DECODE
        if self.steps[0].start:
            return CACHED_PREFIX
        return PREFILL if position < self.steps[0].rows else LATER_CHUNK
