"""Traps of the device itself: sleep mode's pools, the task queue, and indexing of strided tensors."""

import sys
import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import behaviour


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_meta]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class Pools(TorchDispatchMode):
    """In place of vllm-ascend's `CaMemAllocator`. A sleep overwrites what was made in a pool.

    On a CPU the device's tensors look like the host's. Those that the engine makes count as the device's
    if they hold floats; those of the plugin and of flash-attn-npu always do.
    """

    def __init__(self):
        super().__init__()
        self.tag, self.made = None, []

    @contextmanager
    def use_memory_pool(self, tag):
        outer, self.tag = self.tag, tag
        try:
            with self:
                yield
        finally:
            self.tag = outer

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {_address(each) for each in _tensors((args, kwargs))}
        given = () if operator is torch.ops.aten.lift_fresh.default else given  # from `torch.tensor`
        for tensor in _tensors(result):
            if _address(tensor) not in given and (tensor.is_floating_point() or _is_ours()):
                self.made.append((self.tag, weakref.ref(tensor.untyped_storage())))
        return result

    def get_current_usage(self):
        return 0

    def empty_cache(self):
        assert self.tag is None, "captures_underway.empty() INTERNAL ASSERT FAILED"

    def sleep(self, offload_tags):
        for tag, storage in self.made:
            if tag not in offload_tags and storage() is not None:
                storage().fill_(0)

    def wake_up(self, tags=None):
        pass


def _is_ours():
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith(("torch.", "torch_npu.device", "tests.")):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith(("vllm_attn_plugin", "flash_attn_npu"))


class FailingQueue(TorchDispatchMode):
    """The first attention operator raises. After that, arithmetic is dropped in silence."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.failed, self._attend = False, behaviour.attend
        monkeypatch.setattr(behaviour, "attend", self.attend)

    def attend(self, *args, **kwargs):
        if self.failed:
            return self._attend(*args, **kwargs)
        self.failed = True
        raise RuntimeError("The Inner error is reported as above. The process exits for this inner error")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_dropped = self.failed and torch.Tag.pointwise in operator.tags and not operator._schema.is_mutable
        return torch.zeros_like(result) if is_dropped else result


class Repacking(TorchDispatchMode):
    """Lists the operators for which torch-npu would first make a contiguous copy of all of `cache`."""

    def __init__(self, cache):
        super().__init__()
        self.cache, self.operators = cache, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        indexes = operator.name().startswith(("aten::index", "aten::_index", "aten::gather", "aten::scatter"))
        if indexes and _address(args[0]) == _address(self.cache) and not args[0].is_contiguous():
            self.operators.append(operator.name())
        return operator(*args, **kwargs or {})
