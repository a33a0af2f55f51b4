"""What the layers of one forward step have read from masks and lengths.

Nothing tells us of a write to a tensor: inference mode counts no versions, and another library may
share the memory. So each layer compares its tensors with saved copies, and reuses a reading if they match.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch

from vllm_attn_plugin.diffusion.masks import unexpanded

Answer = TypeVar("Answer")


class Remembered(NamedTuple):
    answer: Any
    copies: list[torch.Tensor]
    steady: bool  # no layer has yet brought other values


@dataclass
class DiffusionStep:
    layers: set[str] = field(default_factory=set)  # the layers that have run in this step
    readings: dict[Hashable, Remembered] = field(default_factory=dict)

    def run(
        self,
        question: Hashable,
        tensors: Sequence[torch.Tensor],
        read: Callable[[], Answer],
        attend: Callable[[Answer], torch.Tensor],
    ) -> torch.Tensor:
        """Return `attend(read())`, reusing an earlier `read()` for equal `question` and `tensors`."""
        values = [unexpanded(tensor) for tensor in tensors]
        kinds = ((a.shape, b.shape, a.dtype, a.device) for a, b in zip(tensors, values, strict=True))
        key = (question, *kinds)
        if known := self.readings.get(key):
            comparisons = list(map(Comparison, values, known.copies))
            # With attention queued beside the comparisons, the device has work while the host waits for them.
            ahead = known.steady and not all(each.is_done() for each in comparisons)
            result = attend(known.answer) if ahead else None
            if all(each.is_equal() for each in comparisons):
                return attend(known.answer) if result is None else result
        answer = read()
        copies = [each.clone(memory_format=torch.contiguous_format) for each in values]
        self.readings[key] = Remembered(answer, copies, steady=known is None)
        return attend(answer)


class Comparison:
    """Compares a tensor with its copy on a side stream, so the answer does not wait for work queued later."""

    def __init__(self, tensor: torch.Tensor, copy: torch.Tensor) -> None:
        # Devices compare one element at a time, so wide elements are several times faster.
        if tensor.is_contiguous() and tensor.nbytes % 8 == tensor.storage_offset() % 8 == 0:
            tensor, copy = (each.view(-1).view(torch.int64) for each in (tensor, copy))
        module, stream = torch.get_device_module(tensor.device.type), _side_stream(tensor.device)
        stream.wait_stream(module.current_stream())
        with module.stream(stream):
            self._differs = (tensor != copy).any().to("cpu", non_blocking=True)
            self._done = module.Event()
            self._done.record()

    def is_done(self) -> bool:
        return self._done.query()

    def is_equal(self) -> bool:
        self._done.synchronize()
        return not self._differs


@cache
def _side_stream(device: torch.device) -> Any:
    """The high-priority stream for comparisons.

    At normal priority, attention would hold the whole device, and the host would wait until it was done.
    """
    return torch.get_device_module(device.type).Stream(priority=-1)
