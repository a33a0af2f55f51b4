"""Moving a lowering's arrays to the device, and knowing when nothing may be read back."""

from collections.abc import Collection, Sequence

import numpy as np
import torch


def to_device(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """A contiguous copy of `array` on `device`, made without waiting for the device."""
    host = _staging(array.shape, dtype, device)
    host.numpy()[...] = array
    return host.to(device, non_blocking=True)


def to_device_together(arrays: Collection[np.ndarray], device: torch.device) -> Sequence[torch.Tensor]:
    """Each of `arrays` as a flat int32 tensor on `device`, moved in one transfer."""
    sizes = [array.size for array in arrays]
    host = _staging((sum(sizes),), torch.int32, device)
    np.concatenate(list(arrays), axis=None, out=host.numpy())
    return host.to(device, non_blocking=True).split_with_sizes(sizes)


def _staging(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")


def is_capturing(device: torch.device) -> bool:
    # The CPU has no graphs, and nor do some builds of torch for other devices.
    ask = getattr(torch.get_device_module(device.type), "is_current_stream_capturing", None)
    return ask is not None and ask()
