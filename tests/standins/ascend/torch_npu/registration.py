"""Puts a Python function behind the real wheel's schema of the same name, and logs its calls."""

import inspect
import re
from pathlib import Path
from typing import NamedTuple

import torch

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
_library = torch.library.Library("npu", "FRAGMENT")


def register(function):
    name = function.__name__
    _library.define(re.search(rf"func: ({name}\(.*)", SCHEMAS.read_text())[1])
    declared = getattr(torch.ops.npu, name).default._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    modelled = inspect.signature(function).parameters

    def kernel(*args, **kwargs):
        # The dispatcher drops arguments that equal their defaults.
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        for argument, value in given.items():
            if argument not in modelled and (torch.is_tensor(value) or value != defaults[argument]):
                raise NotImplementedError(f"The stand-in does not model {name}'s {argument}.")
        arguments = {argument: given[argument] for argument in modelled}
        result = function(**arguments)
        calls.append(Call(name, {argument: _logged(value) for argument, value in arguments.items()}))
        return result

    _library.impl(name, kernel, "CPU")


def _logged(value):
    return TensorSeen(tuple(value.shape), value.dtype, value.data_ptr()) if torch.is_tensor(value) else value
