"""Puts a Python function behind the real wheel's schema of the same name, and logs its calls."""

import inspect
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from .limits import require

WHEEL = Path(__file__).resolve().parents[4] / ".vendor" / "torch-npu" / "torch_npu"
SCHEMAS = WHEEL / "csrc" / "aten" / "npu_native_functions_by_codegen.yaml"
if not SCHEMAS.exists():
    raise ImportError(f"The stand-in reads its schemas from {SCHEMAS}. Run `make setup`.")


class TensorSeen(NamedTuple):
    """What the log keeps of a tensor. Keeping the tensor would keep every engine's cache alive."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    address: int


class Call(NamedTuple):
    operator: str
    arguments: dict  # by the schema's names, defaults included; tensors as `TensorSeen`


calls: list[Call] = []
_libraries = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace in ("npu", "atb")}


def register(function, atb_schema=None):
    name, namespace = function.__name__, "atb" if atb_schema else "npu"
    run = _modelled(name, function, inspect.signature(function).parameters, logged="workspace" not in name)
    _define(namespace, name, name + atb_schema if atb_schema else _schema(name), run)
    return getattr(getattr(torch.ops, namespace), name)


class InferenceOperator:
    """A version of the inference operator, with the `.out` form and the workspace that graphs need.

    `renamed` maps this version's names to those of `function`.
    """

    def __init__(self, name, function, renamed=None):
        self._function, self._renamed = function, renamed or {}
        original = {new: old for old, new in self._renamed.items()}
        self._parameters = inspect.signature(function).parameters
        names = [original.get(each, each) for each in self._parameters]
        workspace_name, outputs = f"_{name}_get_max_workspace", ["workspace", "attention_out", "softmax_lse"]
        forms = {
            name: _modelled(name, self._attend, names),
            f"{name}.out": _modelled(f"{name}.out", self._attend_into, names + outputs),
            workspace_name: _modelled(workspace_name, self._workspace, names, logged=False),
        }
        for form, run in forms.items():
            _define("npu", form, _schema(form), run)
        self._packet, self._workspace_query = (
            getattr(torch.ops.npu, each) for each in (name, workspace_name)
        )

    def __call__(self, *args, **kwargs):
        return self._packet(*args, **_lengths_as_lists(kwargs))

    def out(self, *args, out, **kwargs):
        return self._packet.out(*args, attention_out=out[0], softmax_lse=out[1], **_lengths_as_lists(kwargs))

    def get_max_workspace(self, *args, **kwargs):
        return self._workspace_query(*args, **_lengths_as_lists(kwargs))

    def _attend(self, **arguments):
        given = {self._renamed.get(name, name): value for name, value in arguments.items()}
        return self._function(**dict.fromkeys(self._parameters) | given)

    def _attend_into(self, workspace, attention_out, softmax_lse, **arguments):
        needed = len(self._workspace(**arguments))
        require(
            workspace is None or len(workspace) >= needed, "the workspace is another call's, and too small"
        )
        result, log_sum_exp = self._attend(**arguments)
        require(attention_out.shape == result.shape, f"the output must have the shape {list(result.shape)}")
        attention_out.copy_(result)
        if log_sum_exp.numel():
            fits = (softmax_lse.shape, softmax_lse.dtype) == (log_sum_exp.shape, torch.float32)
            require(fits, "the log-sum-exp is (T, N, 1), in float32")
            softmax_lse.copy_(log_sum_exp)
        return attention_out, softmax_lse

    def _workspace(self, query, **arguments):
        return torch.empty(query.numel(), dtype=torch.uint8)


def _lengths_as_lists(arguments):
    """The schemas take a host tensor for a list, and read it before anything is launched."""
    return {
        name: value.tolist() if name.startswith("actual_seq") and torch.is_tensor(value) else value
        for name, value in arguments.items()
    }


@cache
def _schemas():
    return SCHEMAS.read_text()


def _schema(name):
    return re.search(rf"func: ({re.escape(name)}\(.*)", _schemas())[1]


def _define(namespace, name, schema, run):
    defaults = {each.name: each.default_value for each in torch._C.parse_schema(schema).arguments}

    def kernel(*args, **kwargs):
        # The dispatcher drops arguments that equal their defaults.
        return run(defaults | dict(zip(defaults, args, strict=False)) | kwargs, defaults)

    _libraries[namespace].define(schema)
    _libraries[namespace].impl(name, kernel, "CPU")


def _modelled(name, function, modelled, logged=True):
    def run(given, defaults):
        for argument, value in given.items():
            if argument not in modelled and (torch.is_tensor(value) or value != defaults[argument]):
                raise NotImplementedError(f"The stand-in does not model {name}'s {argument}.")
        arguments = {argument: given[argument] for argument in modelled if argument in given}
        result = function(**arguments)
        if logged:
            log(name, arguments)
        return result

    return run


def log(name, arguments):
    calls.append(Call(name, {argument: _logged(value) for argument, value in arguments.items()}))


def _logged(value):
    return TensorSeen(tuple(value.shape), value.dtype, value.data_ptr()) if torch.is_tensor(value) else value
