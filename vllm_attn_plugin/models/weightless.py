"""Running a model that has no weights."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
META, CPU = torch.device("meta"), torch.device("cpu")

# Each gives a tensor that is scaled as its first argument is. Rotary embeddings multiply and add.
_KEEP_FACTOR = {
    *("_to_copy", "_unsafe_view", "add", "alias", "cat", "clone", "expand", "mul", "neg", "permute"),
    *("select", "slice", "squeeze", "t", "transpose", "unsqueeze", "view"),
}


class ZerosForUnknowns(TorchDispatchMode):
    """Code that asks for the values of a meta tensor, as an experts' router does, gets zeros."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        zeros = _zeros_for(operator, args, kwargs)
        return operator(*args, **kwargs) if zeros is None else zeros


class Weightless(TorchDispatchMode):
    """As `ZerosForUnknowns`, but positions and token types keep their values, since masks need them."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[tuple, torch.Tensor] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = [
            leaf
            for each in (*args, *kwargs.values())
            for leaf in (each if isinstance(each, list) else [each])
        ]
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            if kwargs.get("device") != META:
                return operator(*args, **kwargs)
            result = operator(*args, **kwargs)
            return result if result.is_floating_point() else operator(*args, **kwargs | {"device": CPU})
        if (zeros := _zeros_for(operator, args, kwargs)) is not None:
            return zeros
        if operator._schema.is_mutable and isinstance(args[0], torch.Tensor):
            return _scaled(args[0], operator, args)
        if operator is aten.index.Tensor:  # a real boolean index decides the result's shape
            return operator(args[0].to(META), [_real_index(index) for index in args[1]])
        # Working out a result's shape is slow, and each layer repeats the last one's operations.
        call = (operator, *kwargs, *map(_signature, leaves))
        if (known := self._results.get(call)) is not None:
            result = torch.empty_strided(known.shape, known.stride(), dtype=known.dtype, device=META)
            return _scaled(result, operator, args)
        if not all(tensor.is_meta for tensor in tensors):
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(META), (args, kwargs))
        result = operator(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self._results[call] = result
        return _scaled(result, operator, args)


def _zeros_for(operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """None unless the operator asks for the values of a meta tensor."""
    if not (args and isinstance(args[0], torch.Tensor) and args[0].is_meta):
        return None
    if operator is aten._local_scalar_dense.default:
        return torch.zeros((), dtype=args[0].dtype, device=CPU).item()
    if operator is aten._to_copy.default and kwargs.get("device") == CPU:
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=CPU)
    if operator is aten.nonzero.default:
        return torch.zeros(0, args[0].dim(), dtype=torch.long, device=CPU)
    return None


def _signature(leaf: Any) -> Any:
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, torch.Tensor) else repr(leaf)


def factor_of(tensor: torch.Tensor) -> float:
    """The product of the constants by which `tensor` was multiplied since it left its projection."""
    return vars(tensor).get("factor", 1.0)


def _scaled(result: Any, operator: Any, args: tuple) -> Any:
    if isinstance(result, torch.Tensor) and args:
        name = operator.overloadpacket.__name__.removesuffix("_")
        source = args[0][0] if name == "cat" else args[0]
        if name in ("mul", "div") and isinstance(args[1], int | float) and args[1]:
            vars(result)["factor"] = factor_of(source) * (args[1] if name == "mul" else 1 / args[1])
        elif name in _KEEP_FACTOR and factor_of(source) != 1:
            vars(result)["factor"] = factor_of(source)
    return result


def _real_index(index: torch.Tensor | None) -> torch.Tensor | None:
    unknown = index is not None and index.is_meta and index.dtype == torch.bool
    return torch.zeros(index.shape, dtype=torch.bool) if index is not None and unknown else index
