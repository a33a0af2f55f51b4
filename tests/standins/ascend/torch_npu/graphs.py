"""ACL graphs: a capture keeps the operators that were launched, and a replay runs no other Python.

So a replay reads the tensors of the capture, and the host's lengths of the capture. The way round that
is the vendor's: a call inside a task group can be issued again with other arguments, while the graph
waits for it at an external event.

`counts` has the number of "captures", "replays" and "updates". Clear it before counting.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .limits import require

__all__ = [
    "ExternalEvent",
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "is_current_stream_capturing",
]

VENDORS = ("npu", "atb")
# Tensors that the host reads as it issues the call.
HOST_ARGUMENTS = ("context_lens",)
# The rest of the graph reads and writes these, so an update cannot move them.
FIXED_ARGUMENTS = ("query", "key", "value", "key_cache", "value_cache", "out", "attention_out")
NOT_CAPTURABLE = {
    "aten::_local_scalar_dense": "reads a tensor on the host",
    "aten::item": "reads a tensor on the host",
    "aten::nonzero": "has a shape that depends on its data",
    "npu::npu_fusion_attention": "has no form for graphs",
}

counts: Counter[str] = Counter()


class Launch(NamedTuple):
    operator: Any
    args: tuple
    kwargs: dict
    result: Any = None

    @classmethod
    def of(cls, operator, args, kwargs):
        if operator.namespace not in VENDORS:
            return cls(operator, args, kwargs)
        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        return cls(
            operator, (), named | {name: named[name].clone() for name in HOST_ARGUMENTS if name in named}
        )

    def run(self):
        fresh = self.operator(*self.args, **self.kwargs)
        for kept, new in zip(tree_leaves(self.result), tree_leaves(fresh), strict=False):
            if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                kept.copy_(new)

    def footprint(self):
        fixed = {name: self.kwargs[name] for name in FIXED_ARGUMENTS if name in self.kwargs}
        return self.operator, {name: (each.data_ptr(), each.shape) for name, each in fixed.items()}


class TaskGroup:
    def __init__(self):
        self.launches = []

    def run(self):
        for launch in self.launches:
            launch.run()


class Wait(NamedTuple):
    event: "ExternalEvent"


class Reset(NamedTuple):
    event: "ExternalEvent"

    def run(self):
        self.event.is_recorded = False


class _Recorder(TorchDispatchMode):
    """A capture also runs each operator, to learn its result. An update leaves that to the graph."""

    def __init__(self, launches, runs):
        super().__init__()
        self.launches, self.runs = launches, runs

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator._schema.name, kwargs or {}
        if _device.is_host_work:
            return operator(*args, **kwargs)
        require(name not in NOT_CAPTURABLE, f"{name} {NOT_CAPTURABLE.get(name)}, so it cannot be captured")
        if operator.namespace.startswith("vllm"):  # written in Python: a graph holds only what it launches
            with self:
                return operator._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
        launch = Launch.of(operator, args, kwargs)
        if self.runs:
            result = operator(*args, **kwargs)
        else:
            require(operator.namespace in VENDORS, f"an update takes the vendor's operators, not {name}")
            written = [each.name for each in operator._schema.arguments if each.is_write]
            result = tuple(launch.kwargs[each] for each in written) if operator._schema.returns else None
        self.launches.append(launch._replace(result=result))
        return result


class _Device:
    """What is going on: a capture, an update, or a replay that waits for an event."""

    capture = update = stalled = None
    is_host_work = False

    def resume(self):
        replay, self.stalled = self.stalled, None
        if replay is not None and next(replay, None) is not None:
            self.stalled = replay


_device = _Device()


@contextmanager
def on_the_host():
    """A capture leaves out work on the host's own tensors, which here look like the device's."""
    before, _device.is_host_work = _device.is_host_work, True
    try:
        yield
    finally:
        _device.is_host_work = before


class _Interpreted(NamedTuple):
    run: Callable[[], None]


def as_one_launch(run):
    """For a Triton kernel, which the interpreter runs outside torch's operators. A replay runs it again."""

    def launch(*args, **kwargs):
        if _device.capture is not None and not _device.is_host_work:
            _device.capture._nodes.append(_Interpreted(partial(run, *args, **kwargs)))
        with on_the_host():
            return run(*args, **kwargs)

    return launch


class NPUGraph:
    def __init__(self):
        self._nodes = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        require(_device.capture is None, "captures do not nest")
        self._recorder = _Recorder(self._nodes, runs=True)
        self._recorder.__enter__()
        _device.capture = self

    def capture_end(self):
        self._recorder.__exit__(None, None, None)
        _device.capture = None
        counts["captures"] += 1

    def replay(self):
        stalled, _device.stalled = _device.stalled, None
        require(stalled is None, "the last replay still waits for an event, so this one would never start")
        counts["replays"] += 1
        _device.stalled = self._run()
        _device.resume()

    def reset(self):
        self._nodes.clear()

    def _run(self):
        for node in self._nodes:
            if isinstance(node, Wait):
                while not node.event.is_recorded:
                    yield node
            else:
                node.run()


class ExternalEvent:
    is_recorded = False

    def wait(self, stream=None):
        _device.capture._nodes.append(Wait(self))

    def reset(self, stream=None):
        _device.capture._nodes.append(Reset(self))

    def record(self, stream=None):
        self.is_recorded = True
        _device.resume()


@contextmanager
def graph(npu_graph, pool=None, stream=None, auto_dispatch_capture=False, capture_error_mode="global"):
    npu_graph.capture_begin(pool=pool, capture_error_mode=capture_error_mode)
    try:
        yield
    finally:
        npu_graph.capture_end()


def graph_pool_handle():
    return 0, 1


def is_current_stream_capturing():
    return _device.capture is not None


def graph_task_group_begin(stream):
    group = TaskGroup()
    _device.capture._nodes.append(group)
    _device.capture._recorder.launches = group.launches


def graph_task_group_end(stream):
    nodes = _device.capture._recorder.launches = _device.capture._nodes
    return nodes[-1]


def graph_task_update_begin(stream, handle):
    _device.update = handle, _Recorder([], runs=False).__enter__()


def graph_task_update_end(stream):
    (group, recorder), _device.update = _device.update, None
    recorder.__exit__(None, None, None)
    before, after = (
        [each.footprint() for each in side.launches if not each.operator.is_view]
        for side in (group, recorder)
    )
    require(before == after, "an update must issue the same operators, on the same query, cache and output")
    group.launches = recorder.launches
    counts["updates"] += 1
