"""Replacing a function of another package: once, and only while it has the shape that we expect."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from vllm_attn_plugin import settings

_MARK = "_vllm_attn_plugin_wrappers"


class PatchError(RuntimeError):
    """A package has changed shape under one of our patches."""

    def __init__(self, target: str, change: str) -> None:
        super().__init__(target, change)

    def __str__(self) -> str:
        target, change = self.args
        return (
            f"vllm-attn-plugin cannot patch {target}: {change}. Install a supported version of that "
            f"package, or set {settings.BACKEND_VARIABLE}=off."
        )


def wrap(owner: Any, name: str, around: Callable[..., Any], parameters: Iterable[str] = ()) -> None:
    """Make `owner.name(...)` call `around(original, ...)`. Repeating this does nothing.

    `owner` is a module or a class. A method's `self` or `cls` follows `original` like any argument.
    The original must have all the `parameters` named.
    """
    target = f"{owner.__name__}.{name}"
    stored = inspect.getattr_static(owner, name, None)
    binding = type(stored) if isinstance(stored, classmethod | staticmethod) else None
    original = getattr(stored, "__func__", stored)
    if not callable(original):
        raise PatchError(target, "it no longer exists")
    label = f"{around.__module__}.{around.__qualname__}"
    applied = getattr(original, _MARK, ())
    if label in applied:
        return
    if missing := [wanted for wanted in parameters if wanted not in inspect.signature(original).parameters]:
        raise PatchError(target, f"it no longer takes {', '.join(missing)}")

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
        target = f"{module.__name__}.{function.__name__}"
        raise PatchError(target, f"it no longer takes exactly {', '.join(expected)}")
    setattr(module, function.__name__, function)


def member(owner: Any, name: str) -> Any:
    """`owner.name`, which a patch relies on. Raises `PatchError` if it no longer exists."""
    if not hasattr(owner, name):
        raise PatchError(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}", "it no longer exists")
    return getattr(owner, name)


def own_class(module: Any, name: str) -> type:
    """The class that `module` defines, even if another plugin has put a subclass in its place."""
    found = member(module, name)
    return next((base for base in found.__mro__ if base.__module__ == module.__name__), found)
