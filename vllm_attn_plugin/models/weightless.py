"""Dispatch modes for running a model that has no weights."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from vllm_attn_plugin.models.factors import note_factor
from vllm_attn_plugin.models.isolation import IsolatedError

aten = torch.ops.aten
META, CPU = torch.device("meta"), torch.device("cpu")
_MOST_VALUES = 2**27  # enough for the rotation of a million positions
# These take only a shape or a dtype from their tensor.
_CONSTANTS = (aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like, aten.full_like)


class TooLongError(Exception):
    """A run took more operations than it was allowed."""


class ZerosForUnknowns(TorchDispatchMode):
    """Gives zeros to code that asks for the values of a meta tensor, as an experts' router does."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        zeros = _zeros_for(operator, args, kwargs)
        return operator(*args, **kwargs) if zeros is None else zeros


class Weightless(TorchDispatchMode):
    """As `ZerosForUnknowns`, but positions and token types keep their values, since masks need them.

    With `keeps_values`, so does all else that no weight has touched, such as a rotation or a hand-made mask.
    """

    def __init__(self, most_operations: int | None = None, keeps_values: bool = False) -> None:
        super().__init__()
        self.keeps_values = keeps_values
        self.keeps_masks = True  # if not, a mask that starts as a constant can take unknown values
        self.operations, self.most_operations = 0, most_operations
        self._results: dict[tuple, torch.Tensor] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.operations += 1
        if self.most_operations is not None and self.operations > self.most_operations:
            raise TooLongError
        result = self._result(operator, args, kwargs or {})
        note_factor(operator, args, kwargs or {}, result)
        return result

    def _constant(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
        """The result of an operator that needs no weights, with its values if those are wanted."""
        result = operator(*args, **kwargs)
        if not self.keeps_masks and result.dim() > 2 and not result.is_floating_point():
            return result
        is_wanted = (
            self.keeps_values and operator.overloadpacket is not aten.empty and result.numel() <= _MOST_VALUES
        )
        return (
            operator(*args, **kwargs | {"device": CPU})
            if is_wanted or not result.is_floating_point()
            else result
        )

    def _result(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        leaves = [
            leaf
            for each in (*args, *kwargs.values())
            for leaf in (each if isinstance(each, list) else [each])
        ]
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            if kwargs.get("device") != META:
                return operator(*args, **kwargs)
            return self._constant(operator, args, kwargs)
        if (zeros := _zeros_for(operator, args, kwargs)) is not None:
            return zeros
        if operator._schema.is_mutable and isinstance(args[0], torch.Tensor):
            return _made_unknown(args[0]) if self.keeps_values else args[0]
        if self.keeps_values and operator.overloadpacket in _CONSTANTS:
            return self._constant(operator, args, kwargs)
        # The experts' product takes no float32.
        if operator.overloadpacket.__name__ == "_grouped_mm" and args[0].dtype == torch.float32:
            return operator(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).float()
        if operator is aten.index.Tensor:  # a real boolean index decides the result's shape
            return operator(args[0].to(META), [_real_index(index) for index in args[1]])
        # Working out a result's shape is slow, and each layer repeats the last one's operations.
        call = (operator, *kwargs, *map(_signature, leaves))
        if (known := self._results.get(call)) is not None:
            return torch.empty_strided(known.shape, known.stride(), dtype=known.dtype, device=META)
        if not all(tensor.is_meta for tensor in tensors):
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(META), (args, kwargs))
        result = operator(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self._results[call] = result
        return result


class LiteralsKeepValues(TorchFunctionMode):
    """Completes `Weightless(keeps_values=True)`: `torch.tensor` drops its values before any operator runs."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META:
            kwargs = kwargs | {"device": CPU}
        return function(*args, **kwargs)


def _zeros_for(operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Zeros in place of the result if the operator asks for a meta tensor's values, or else None."""
    if not (args and isinstance(args[0], torch.Tensor) and args[0].is_meta):
        return None
    if operator is aten._local_scalar_dense.default:
        return torch.zeros((), dtype=args[0].dtype, device=CPU).item()
    if operator is aten._to_copy.default and kwargs.get("device") == CPU:
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=CPU)
    if operator is aten.nonzero.default:
        return torch.zeros(0, args[0].dim(), dtype=torch.long, device=CPU)
    return None


def _made_unknown(tensor: torch.Tensor) -> torch.Tensor:
    """Mark a tensor into which unknown values were written."""
    if tensor.is_meta:
        return tensor
    if not tensor.is_floating_point():
        raise IsolatedError("it makes its masks by hand, from its weights")
    return tensor.fill_(torch.nan)


def _signature(leaf: Any) -> Any:
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, torch.Tensor) else repr(leaf)


def _real_index(index: torch.Tensor | None) -> torch.Tensor | None:
    unknown = index is not None and index.is_meta and index.dtype == torch.bool
    return torch.zeros(index.shape, dtype=torch.bool) if index is not None and unknown else index
