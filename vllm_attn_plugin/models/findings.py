"""What comes of a difference between the attention that a model asks for and what the engine builds."""

from dataclasses import dataclass
from enum import Enum


class Outcome(Enum):
    MENDED = "mended"
    REFUSED = "refused"
    DISPUTED = "disputed"  # the references disagree, and vLLM's answer stands
    WARNED = "warned"


@dataclass(frozen=True)
class Finding:
    name: str
    outcome: Outcome
    text: str
