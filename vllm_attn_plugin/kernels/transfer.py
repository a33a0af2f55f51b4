"""Moving a lowering's arrays to the device, and knowing when nothing may be read back."""

import numpy as np
import torch


def to_device(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """A contiguous copy of `array` on `device`, made without waiting for the device."""
    host = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")
    host.numpy()[...] = array
    return host.to(device, non_blocking=True)


def is_capturing(device: torch.device) -> bool:
    # The CPU has no graphs, nor has every build for other devices.
    ask = getattr(torch.get_device_module(device.type), "is_current_stream_capturing", None)
    return ask is not None and ask()
