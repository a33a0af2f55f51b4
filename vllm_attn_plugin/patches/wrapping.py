"""Replacing a function of the host: once, and only while it has the shape that we expect."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

_MARK = "_vllm_attn_plugin_wrappers"


class PatchError(RuntimeError):
    """The host has changed shape under one of our patches."""


def wrap(owner: Any, name: str, around: Callable[..., Any], parameters: Iterable[str] = ()) -> None:
    """Make `owner.name(...)` call `around(original, ...)`. Repeating this does nothing.

    `owner` is a module or a class. A method's `self` or `cls` follows `original` like any argument.
    The original must have all the `parameters` named.
    """
    target = f"{owner.__name__}.{name}"
    member = inspect.getattr_static(owner, name, None)
    binding = type(member) if isinstance(member, classmethod | staticmethod) else None
    original = getattr(member, "__func__", member)
    if not callable(original):
        raise PatchError(f"vllm-attn-plugin cannot patch {target}: it no longer exists.")
    label = f"{around.__module__}.{around.__qualname__}"
    applied = getattr(original, _MARK, ())
    if label in applied:
        return
    if missing := [wanted for wanted in parameters if wanted not in inspect.signature(original).parameters]:
        raise PatchError(f"vllm-attn-plugin cannot patch {target}: it no longer takes {', '.join(missing)}.")

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(wrapper, _MARK, (*applied, label))
    setattr(owner, name, binding(wrapper) if binding else wrapper)


def replace(module: Any, function: Callable[..., Any]) -> None:
    """Put `function` in place of its namesake in `module`, which must take the same parameters."""
    original = getattr(module, function.__name__, None)
    expected = list(inspect.signature(function).parameters)
    if original is None or list(inspect.signature(original).parameters) != expected:
        raise PatchError(
            f"vllm-attn-plugin cannot patch {module.__name__}.{function.__name__}: "
            f"it no longer takes exactly {', '.join(expected)}."
        )
    setattr(module, function.__name__, function)
