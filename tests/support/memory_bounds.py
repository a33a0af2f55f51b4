"""Under Triton's interpreter, our programs may touch only the tensors that they were launched with.

A stray read rarely changes a result here, and on a card it can end the process.
"""

import numpy as np
import torch

_ACCESSES = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}


class Bounds:
    """`extents` has the first byte of each of the running launch's tensors, and the byte after its last."""

    def __init__(self):
        self.extents = None

    def install(self, patch):
        from triton.runtime import interpreter

        launch = interpreter.GridExecutor.__call__

        def watched_launch(executor, *arguments, **options):
            is_ours = executor.fn.__module__.startswith("vllm_attn_plugin.")
            tensors = [each for each in arguments if isinstance(each, torch.Tensor) and each.numel()]
            self.extents = [*map(_extent, tensors)] if is_ours else None
            return launch(executor, *arguments, **options)

        patch.setattr(interpreter.GridExecutor, "__call__", watched_launch)
        builder = interpreter.InterpreterBuilder
        for name, places in _ACCESSES.items():
            patch.setattr(builder, name, self._watched(getattr(builder, name), *places))

    def _watched(self, access, pointers_at, mask_at):
        def watched_access(builder, *arguments, **options):
            if self.extents is not None:
                self._check(*np.broadcast_arrays(arguments[pointers_at].data, arguments[mask_at].data))
            return access(builder, *arguments, **options)

        return watched_access

    def _check(self, pointers, mask):
        if (used := pointers[mask.astype(bool)]).size:
            low, high = int(used.min()), int(used.max())
            assert any(start <= low and high < end for start, end in self.extents), (
                "an access is out of bounds"
            )


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
