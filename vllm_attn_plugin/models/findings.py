"""The outcome of a mismatch between the attention that a model asks for and what the engine builds."""

from dataclasses import dataclass
from enum import Enum


class Outcome(Enum):
    MENDED = "mended"
    REFUSED = "refused"
    DISPUTED = "disputed"  # vLLM and transformers disagree, and vLLM's answer stands
    SKIPPED = "skipped"  # the user left its mend or refusal out, so the answer is wrong


@dataclass(frozen=True)
class Finding:
    name: str
    outcome: Outcome
    text: str
    cure: str = ""  # what the user can do about a refusal
    refusal: str = "unlike_reference"  # the name that lifts a refusal
