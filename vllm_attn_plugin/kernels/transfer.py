"""Moving a plan's host arrays to the device."""

import numpy as np
import torch


def to_device(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """A contiguous copy of `array` on `device`, made without waiting for the device."""
    host = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")
    host.numpy()[...] = array
    return host.to(device, non_blocking=True)
