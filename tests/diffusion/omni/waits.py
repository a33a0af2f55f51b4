"""Counts the calls that would make the host wait, if the CPU's tensors lay on an accelerator."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal"}
SIZED_BY_VALUES = {"nonzero", "masked_select", "unique"}


class Waits(TorchFunctionMode):
    """A tensor is on the host if it was sent to `"cpu"` by name, or was made from such tensors alone."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        on_host = bool(tensors) and all(getattr(each, "is_on_host", False) for each in tensors)
        fetches = name == "cpu" or (name == "to" and isinstance(args[-1], str) and args[-1] == "cpu")
        selects = name == "__getitem__" and any(each.dtype == torch.bool for each in tensors[1:])
        self.count += not on_host and (fetches or selects or name in READS | SIZED_BY_VALUES)
        if torch.is_tensor(result) and (fetches or on_host):
            result = result.detach()  # the caller's tensor may be the result too
            result.is_on_host = True
        return result
