"""What a workload is: our call, and the peers' calls that it is timed against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from vllm_attn_plugin.kernels.base import Kernel

TimedCall = Callable[[], torch.Tensor]


class Peer(NamedTuple):
    name: str
    prepare: Callable[[], TimedCall]
    same_answer: bool = True  # False for a yardstick, such as a copy, which computes something else


class Contest(NamedTuple):
    ours: Callable[[], Any]
    peers: list[Peer]
    plan: Callable[[], object] | None = None  # the per-step work, which `ours` leaves out
    least_ms: float | None = None  # what the card's bandwidth and arithmetic allow


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[Kernel, torch.device], Contest]
    # Where it runs when no workload is named.
    default_on: Literal["accelerator", "nvidia", "cpu", "any", "none"] = "accelerator"
    host_time: bool = False  # the host's time is the measure, not the device's
    in_graph: bool = False  # on CUDA, time replays of a graph, as the launch would dominate
