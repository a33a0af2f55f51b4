"""The real wheel's Python modules, over the stand-in's native ones. See `xpu_standin`."""

from pathlib import Path

from xpu_standin import NEWEST, RELEASE

_FOLDER = "vllm-xpu-kernels" if RELEASE == NEWEST else f"vllm-xpu-kernels-{RELEASE}"
WHEEL = Path(__file__).resolve().parents[4] / ".vendor" / _FOLDER / "vllm_xpu_kernels"
if not WHEEL.is_dir():
    raise ImportError(f"The XPU stand-in needs the real wheel in {WHEEL}. Run `make setup`.")
# This folder comes first, so its modules hide the wheel's shared libraries.
__path__.append(str(WHEEL))

from .flash_attn_interface import flash_attn_varlen_func  # noqa: E402, F401
