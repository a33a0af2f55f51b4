"""Tracks the terms that reach a softmax, for a model that computes its own scores or adds to its mask."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_attn_plugin.models.factors import joint_factor
from vllm_attn_plugin.models.mask_reading import MaskValues, Predicate, UnknownMaskError

_RESHAPES = {"_to_copy", "_unsafe_view", "alias", "clone", "expand", "slice", "unsqueeze", "view"}
_HIDING = -1e4  # a score this low has no weight


@dataclass(frozen=True)
class Terms:
    """What one tensor of scores is made of. An operation that is not understood gives a tensor no terms."""

    head_size: int | None = None  # set if the tensor holds the product of queries and keys
    scale: float = 1.0  # of that product
    input_scale: float | None = 1.0
    softcap: float | None = None
    sinks: bool = False
    predicate: Predicate | None = None
    bias: torch.Tensor | None = None  # computed from positions alone, so its values are known
    marks_hidden: bool = False  # the tensor is true where `predicate` is false

    @property
    def is_bare_product(self) -> bool:
        added = (self.softcap, self.predicate, self.bias)
        return self.head_size is not None and not self.sinks and all(each is None for each in added)

    def times(self, factor: float) -> "Terms":
        bias = None if self.bias is None else self.bias * factor
        return replace(
            self, scale=self.scale * factor, softcap=self.softcap and self.softcap * factor, bias=bias
        )

    def plus(self, other: "Terms") -> "Terms | None":
        parts = [name for name in ("head_size", "predicate", "bias") if getattr(other, name) is not None]
        if any(getattr(self, name) is not None for name in parts) or self.marks_hidden or other.marks_hidden:
            return None
        parts += ["scale", "input_scale", "softcap"] if other.head_size else []
        return replace(self, **{name: getattr(other, name) for name in parts})

    def slopes(self, heads: int) -> tuple[float, ...]:
        """Each head's ALiBi slope. Any other kind of bias raises `UnknownMaskError`."""
        if self.bias is None:
            return ()
        steps = self.bias.float().diff().reshape(heads, -1)
        if not torch.allclose(steps, steps[:, :1], rtol=0.1):  # loose, as the bias is in bfloat16
            raise UnknownMaskError("its scores get a bias other than ALiBi")
        return tuple(steps.mean(1).tolist())


def terms_of(tensor: Any) -> Terms | None:
    if not isinstance(tensor, torch.Tensor):
        return None
    if not tensor.is_meta and tensor.dim() == 4 and (seen := _seen_under(tensor)) is not None:
        return Terms(predicate=MaskValues(seen))
    if not tensor.is_meta:
        return Terms(bias=tensor) if tensor.is_floating_point() and tensor.dim() > 2 else None
    return vars(tensor).get("terms")


def _seen_under(mask: torch.Tensor) -> torch.Tensor | None:
    """`[rows, keys]`, true where a row sees a key, if `mask` only hides keys, and alike in all heads."""
    if mask.shape[:2] != (1, 1):
        return None
    if mask.dtype == torch.bool:
        return mask[0, 0]
    is_mask = mask.is_floating_point() and bool(((mask == 0) | (mask <= _HIDING)).all())
    return mask[0, 0] == 0 if is_mask else None


class FollowTerms(TorchDispatchMode):
    """Carries `Terms` through each operation, and calls `on_softmax` with each softmax's input."""

    def __init__(self, on_softmax: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self.on_softmax = on_softmax

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, result = operator.overloadpacket.__name__, operator(*args, **kwargs or {})
        if name == "_softmax":
            self.on_softmax(args[0])
        elif isinstance(result, torch.Tensor) and result.is_meta and args:
            vars(result)["terms"] = _terms_after(name.removesuffix("_"), args, kwargs or {})
        return result


def _terms_after(name: str, args: tuple, options: dict[str, Any]) -> Terms | None:
    if name == "bmm":
        return _product(*args)
    if name == "cat":
        return _with_sinks(*args[0]) if len(args[0]) == 2 else None
    if (first := terms_of(args[0])) is None or name in _RESHAPES:
        return first
    if name == "baddbmm":
        return first.times(options.get("beta", 1)).plus(_product(*args[1:]).times(options.get("alpha", 1)))
    number = args[-1] if isinstance(args[-1], int | float) else None
    second = terms_of(args[1]) if len(args) > 1 else None
    if name == "add" and second and not options:
        return first.plus(second)
    if name in ("mul", "div") and number and number > 0:
        return first.times(number if name == "mul" else 1 / number)
    if name == "tanh" and first.is_bare_product:
        return replace(first, softcap=1.0)
    if name == "sub" and getattr(args[1], "shape", ())[-1:] == (1,):  # a row's maximum changes no weight
        return first
    if name == "lt" and number and _HIDING < number < 0 and first.head_size is None and first.bias is None:
        return replace(first, marks_hidden=True)
    if name == "masked_fill" and second and second.marks_hidden and number and number <= _HIDING:
        return first.plus(replace(second, marks_hidden=False))
    return None


def _product(queries: torch.Tensor, keys: torch.Tensor) -> Terms:
    return Terms(queries.shape[-1], input_scale=joint_factor(queries, keys))


def _with_sinks(scores: torch.Tensor, column: torch.Tensor) -> Terms | None:
    terms = terms_of(scores)
    is_one_more_key = terms and terms.head_size and column.shape == (*scores.shape[:-1], 1)
    return replace(terms, sinks=True) if terms and is_one_more_key else None
