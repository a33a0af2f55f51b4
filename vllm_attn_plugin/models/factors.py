"""Tracks the constant by which a model multiplies its queries and keys between projection and attention.

Learned weights count as 1, since an engine loads the same ones. Any operation that is not understood makes
the factor unknown, until a normalisation sets the size afresh.
"""

from enum import Enum, auto
from typing import Any

import torch


class _Kind(Enum):
    """Tensors that are understood, but are no multiple of an activation."""

    ROTATION = auto()  # a rotary embedding's cosines or sines
    SQUARE = auto()
    MEAN_SQUARE = auto()
    RMS = auto()
    INVERSE_RMS = auto()


_Factor = float | _Kind | None

# Operators that keep the factor: each gives values of its first argument, in another shape, order, type or
# sign.
_REARRANGING = {
    *("_to_copy", "_unsafe_view", "alias", "clone", "detach", "embedding", "expand", "flip", "index"),
    *("index_select", "neg", "permute", "repeat", "roll", "select", "slice", "split", "split_with_sizes"),
    *("squeeze", "t", "transpose", "unbind", "unsqueeze", "view", "view_as_complex", "view_as_real"),
}
_NORMALISING = {"native_layer_norm", "_fused_rms_norm"}
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}
_POWERS = {
    (_Kind.MEAN_SQUARE, 0.5): _Kind.RMS,
    (_Kind.MEAN_SQUARE, -0.5): _Kind.INVERSE_RMS,
    (_Kind.RMS, -1): _Kind.INVERSE_RMS,
}


def joint_factor(queries: torch.Tensor, keys: torch.Tensor) -> float | None:
    """The constant by which the product of `queries` and `keys` is scaled, or None if that is unknown."""
    product = _product(_factor(queries), _factor(keys))
    return product if isinstance(product, float) else None


def note_factor(operator: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
    """Record the factor on each tensor that an operator returned for these arguments."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    factor = None if not args or "alpha" in kwargs else _factor_after(name, args)
    for tensor in result if isinstance(result, list | tuple) else [result]:
        if isinstance(tensor, torch.Tensor) and tensor.is_meta:
            if operator._schema.is_mutable and factor != _factor(tensor):
                # Other views of this memory have changed too, perhaps in part.
                vars(tensor.untyped_storage())["rescalings"] = _rescalings(tensor) + 1
            vars(tensor)["factor"] = (factor, _rescalings(tensor))


def _rescalings(tensor: torch.Tensor) -> int:
    return vars(tensor.untyped_storage()).get("rescalings", 0)


def _factor(value: Any) -> _Factor:
    if isinstance(value, int | float):
        return float(value)
    if not isinstance(value, torch.Tensor):
        return None
    if not value.is_meta:
        return float(value) if value.numel() == 1 and not value.is_complex() else None
    # A single number may be a constant that is kept as a parameter.
    is_learned = isinstance(value, torch.nn.Parameter) and value.numel() > 1
    factor, rescalings = vars(value).get("factor", (1.0 if is_learned else None, 0))
    return factor if rescalings == _rescalings(value) else None


def _factor_after(name: str, args: tuple) -> _Factor:
    if name in ("cat", "stack"):
        return _common(*map(_factor, args[0]))
    first, second = _factor(args[0]), _factor(args[1]) if len(args) > 1 else None
    if name in _REARRANGING:
        return first
    if name in _NORMALISING:
        return 1.0
    if name in ("cos", "sin"):
        return _Kind.ROTATION
    if name == "copy":
        return second
    if name == "mul" and _Kind.ROTATION in (first, second):
        return _rotated(args[0] if second is _Kind.ROTATION else args[1])
    if name in ("mul", "mm", "bmm"):
        return _Kind.SQUARE if args[0] is args[1] else _product(first, second)
    if name == "addmm":  # with a bias
        return _common(first, _product(second, _factor(args[2])))
    if name == "div":
        return _product(first, _power(second, -1))
    if name in ("add", "sub"):
        # An epsilon, or the 1 that some norms add to their weights.
        keeps = isinstance(args[1], int | float) and first in (1.0, _Kind.MEAN_SQUARE)
        return first if keeps else _common(first, second)
    if name == "mean":
        return _Kind.MEAN_SQUARE if first is _Kind.SQUARE else None
    if name == "pow" and second == 2:
        return _Kind.SQUARE
    exponent = second if name == "pow" else _EXPONENTS.get(name)
    return _power(first, exponent) if isinstance(first, _Kind) else None


def _rotated(other: Any) -> _Factor:
    """The factor of `other` times a rotary embedding's cosines or sines.

    Scaled cosines, as in YaRN, are unknown: an engine may put that factor in its own cosines, or in its
    scale.
    """
    if isinstance(other, torch.Tensor) and other.is_meta:
        return _factor(other)
    return _Kind.ROTATION if _factor(other) == 1 else None


def _common(*factors: _Factor) -> _Factor:
    return factors[0] if len(set(factors)) == 1 else None


def _power(base: _Factor, exponent: Any) -> _Factor:
    if isinstance(base, _Kind):
        return _POWERS.get((base, exponent))
    return base**exponent if base else None


def _product(first: _Factor, second: _Factor) -> _Factor:
    if _Kind.INVERSE_RMS in (first, second):
        return 1.0
    if isinstance(first, float) and isinstance(second, float):
        return first * second
    return None
