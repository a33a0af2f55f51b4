"""Whether a device still works after an operator has raised."""

from secrets import randbelow

import torch


class DeviceLostError(RuntimeError):
    """The device no longer runs operators, so no fallback could be right."""


def require_live(device: torch.device, error: Exception) -> None:
    """Raise `DeviceLostError` if `device` runs no more operators. Call this before carrying on from `error`.

    torch-npu raises once when a queued operator fails, and then drops every later one in silence.
    """
    # The number is random, so that stale memory left by a dropped operator cannot hold the right answer.
    number = 1 + randbelow(2**20)
    try:
        is_live = (
            torch.tensor([number], dtype=torch.int32, device="cpu").to(device) * 2
        ).item() == 2 * number
    except Exception:  # a consequence of `error`, which is the one to report
        is_live = False
    if not is_live:
        raise DeviceLostError(
            f"The device {device} runs no more operators after this error, so the process has to end: "
            f"{type(error).__name__}: {error}"
        ) from error
