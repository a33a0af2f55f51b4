"""Which layer of which part of a model a module is."""

import re
from dataclasses import dataclass
from enum import Enum


class Component(Enum):
    TEXT = "text"
    TOWER = "tower"  # an image or audio encoder
    DRAFTER = "drafter"


@dataclass(frozen=True)
class LayerId:
    component: Component
    index: int | None  # within its component


def layer_index(path: str) -> int | None:
    """A module's index in its stack of layers: the number after `layers`, or else the path's first number."""
    found = re.search(r"(?:^|\.)layers\.(\d+)(?:\.|$)", path) or re.search(r"(?:^|\.)(\d+)(?:\.|$)", path)
    return int(found[1]) if found else None
