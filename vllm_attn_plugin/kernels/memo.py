"""Remembers what was read from a tensor, for exactly as long as the tensor holds the same values.

Answers hang on the tensor's storage object: its views share them, and they die with it, so a new
tensor at a freed address inherits nothing.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

Answer = TypeVar("Answer")
Unchanged = Callable[[torch.Tensor], bool]

ANSWERS_PER_STORAGE = 8
# Where operators ask torch for a writable pointer before they write. torch-npu's need not.
WATCHABLE_DEVICES = ("cpu", "cuda", "xpu")


class _Known(NamedTuple):
    answer: Any
    watched: bool  # then the answer holds while the storage keeps its mark
    unchanged: Unchanged | None  # the test for when there is no mark


_answers: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Known]] = WeakKeyDictionary()


def remembered(tensor: torch.Tensor, question: Hashable, read: Callable[[torch.Tensor], Answer]) -> Answer:
    """`read(tensor)`, which `question` identifies. The answer must not share the tensor's memory."""
    answers = _answers.setdefault(tensor.untyped_storage(), {})
    key = (question, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
    known = answers.get(key)
    if known and ((known.watched and _is_watched(tensor)) or (known.unchanged and known.unchanged(tensor))):
        return known.answer
    answers.pop(key, None)
    # Watching the storage anew would hide the last write from the other answers.
    for other in [other for other in answers if answers[other].watched and not _is_watched(tensor)]:
        del answers[other]
    if len(answers) == ANSWERS_PER_STORAGE:
        del answers[next(iter(answers))]
    answer = read(tensor)
    answers[key] = _Known(answer, *_witnesses(tensor, lost_mark=known is not None))
    return answer


def _witnesses(tensor: torch.Tensor, lost_mark: bool) -> tuple[bool, Unchanged | None]:
    """The cheapest sound tests that the tensor still holds what it holds now."""
    # Memory that NumPy or another library shares is not resizable, and changes without torch's knowledge.
    if tensor.untyped_storage().resizable():
        if _can_watch(tensor.device) and _watch(tensor):
            # On a GPU, Inductor takes the address of each input of a graph, which clears the mark too.
            return True, _equals_copy(tensor) if lost_mark else None
        if not tensor.is_inference():
            version = tensor._version
            return False, lambda now: not now.is_inference() and now._version == version
    return False, _equals_copy(tensor)


def _equals_copy(tensor: torch.Tensor) -> Unchanged:
    copy = unexpanded(tensor).clone()
    return lambda now: torch.equal(unexpanded(now), copy)


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """The view of `tensor` in which each axis that `expand` made has size 1."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _watch(tensor: torch.Tensor) -> bool:
    """Mark the storage copy-on-write. The first write clears the mark, even in inference mode.

    The clone is dropped at once, so that write has nobody to copy for, and the data never moves.
    """
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # pinned or shared memory
        return False
    return _is_watched(tensor)


def _is_watched(tensor: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


@cache
def _can_watch(device: torch.device) -> bool:
    """The mark is private to torch, so see it work before trusting it."""
    if device.type not in WATCHABLE_DEVICES or not hasattr(torch._C, "_is_cow_tensor"):
        return False
    probe = torch.zeros(2, device=device)
    return _watch(probe) and not _is_watched(probe.fill_(1))
