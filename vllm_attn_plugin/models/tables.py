"""Gives values to the tables, such as a rotary embedding's, of a model that was built on the meta device.

This changes torch's classes, so use it only in a process of its own.
"""

from contextlib import suppress
from math import inf
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_attn_plugin.models.weightless import CPU

_ARGUMENTS = "_vllm_attn_plugin_arguments"


def remember_arguments(base: Any = torch.nn.Module) -> None:
    """Make each new instance of `base` keep the arguments of its constructor."""
    new = base.__new__ if "__new__" in vars(base) else lambda cls, *args, **kwargs: object.__new__(cls)

    def remembering(cls: type, *args: Any, **kwargs: Any) -> Any:
        module = new(cls, *args, **kwargs)
        vars(module)[_ARGUMENTS] = args, kwargs
        return module

    base.__new__ = remembering


def constructed_again(module: torch.nn.Module) -> torch.nn.Module:
    args, kwargs = vars(module)[_ARGUMENTS]
    with CPU:
        return type(module)(*args, **kwargs).eval()


def fill_tables(model: torch.nn.Module, most_rows: float = inf) -> None:
    """Construct again, on the CPU, each module that has buffers but no weights. Long tables are cut short."""
    built: dict[tuple, dict[str, Any]] = {}
    for module in list(model.modules()):
        tensors = [*module.buffers(False), *filter(torch.is_tensor, vars(module).values())]
        if not any(each.is_meta for each in tensors) or any(True for _ in module.parameters()):
            continue
        if _ARGUMENTS not in vars(module) or hasattr(
            module, "layer_name"
        ):  # an engine's layer registers itself
            continue
        args, kwargs = vars(module)[_ARGUMENTS]
        # Some models give each layer a large table of its own.
        key = (type(module), *kwargs, *(_identity(each) for each in (*args, *kwargs.values())))
        # A table that stays without values leaves positions unknown.
        with suppress(Exception), _ShortRanges(most_rows):
            if key not in built:
                built[key] = vars(constructed_again(module))
            module.__dict__ = dict(built[key])


class _ShortRanges(TorchFunctionMode):
    def __init__(self, most: float) -> None:
        super().__init__()
        self.most = most

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is torch.arange and len(args) == 1:
            args = (min(args[0], self.most),)
        return function(*args, **kwargs or {})


def _identity(argument: Any) -> Any:
    return argument if isinstance(argument, int | float | str) else id(argument)
