"""The calls into vllm-xpu-kernels."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.piecewise import with_positive_scale
from vllm_attn_plugin.kernels.shape import Scoring
from vllm_attn_plugin.kernels.xpu.tensors import loadable, unsupported_cache, widened
from vllm_attn_plugin.kernels.xpu.wheel import TESTED_VERSION

FP8_FORMATS = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}

_OPERATORS = ("_vllm_fa2_C::varlen_fwd", "_C_cache_ops::reshape_and_cache_flash")
# Arguments that early releases lack.
_ARGUMENTS = ("is_mix_batch", "s_aux", "k_descale")
_PYTHON_LOOP = "_fallback_varlen_attn"


@cache
def _interface() -> ModuleType:
    interface = import_module("vllm_xpu_kernels.flash_attn_interface")
    if not interface.FA2_AVAILABLE:  # it hides the failure to load its own library
        raise ImportError(interface.FA2_UNAVAILABLE_REASON)
    for library in ("_C", "_xpu_C"):
        import_module(f"vllm_xpu_kernels.{library}")
    return interface


@cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


@cache
def _without_python_loop(wrapper: Any) -> Callable[..., Any]:
    """A copy of Intel's wrapper that raises where the original would fall back to its Python loop.

    A build may hide which kernels it has, so a missing one cannot always be foreseen.
    """
    if _PYTHON_LOOP not in (names := getattr(wrapper, "__globals__", {})):
        return wrapper
    copy = FunctionType(
        wrapper.__code__,
        names | {_PYTHON_LOOP: _refuse_loop},
        None,
        wrapper.__defaults__,
        wrapper.__closure__,
    )
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    return copy


def _refuse_loop(*arguments: Any, **options: Any) -> NoReturn:
    raise RuntimeError(
        f"This build of vllm-xpu-kernels lacks an attention kernel that {TESTED_VERSION} has. "
        f"Install that version, or set {settings.BACKEND_VARIABLE}=triton."
    )


def varlen_function() -> Callable[..., Any]:
    return _interface().flash_attn_varlen_func


def takes(argument: str) -> bool:
    """Whether the installed `flash_attn_varlen_func` has this argument."""
    return argument in _parameters(varlen_function())


def unavailable(device: torch.device) -> str | None:
    try:
        _interface()
    except Exception as error:
        return f"importing vllm-xpu-kernels failed with {type(error).__name__}: {error}"
    if missing := [argument for argument in _ARGUMENTS if not takes(argument)]:
        return (
            f"the installed vllm-xpu-kernels has no {missing[0]} argument in flash_attn_varlen_func. "
            f"Version {TESTED_VERSION} is tested"
        )
    key = torch._C._dispatch_key_for_device(device.type)
    for name in _OPERATORS:
        if not (
            torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
        ):
            return f"vllm-xpu-kernels has no {name} for {device.type} tensors"
    return None


class VarlenCall(NamedTuple):
    options: dict[str, Any]

    def attend(self, operands: Operands) -> torch.Tensor:
        return attend(operands, **self.options)


class GatheringCall(NamedTuple):
    """A call that gathers its rows of the block table in each run, as they are too large to keep."""

    options: dict[str, Any]
    block_table: torch.Tensor  # the batch's
    sequence: torch.Tensor  # of each piece

    def attend(self, operands: Operands) -> torch.Tensor:
        return attend(operands, block_table=self.block_table.index_select(0, self.sequence), **self.options)


def attend(operands: Operands, **options: Any) -> torch.Tensor:
    """One `flash_attn_varlen_func` call. Returns `operands.out` if it could write there."""
    query, key, value, out, scoring = operands
    if key.dim() == 3:
        key, value = loadable(key), loadable(value)
    elif reason := unsupported_cache(key, value):  # routes avoid this, and a wrong answer would be silent
        raise ValueError(f"The xpu kernel cannot run: {reason}. Set {settings.BACKEND_VARIABLE}=triton.")
    if key.dtype in FP8_FORMATS:
        options["k_descale"], options["v_descale"] = _scales(scoring, query.device)
    query, scale = with_positive_scale(query, scoring.scale)
    value_size = value.shape[-1]
    # Only the decode kernel reads the values' own head size.
    if value_size < key.shape[-1] and (key.dim() == 3 or options["max_seqlen_q"] > 1):
        value = widened(value, key)
    # The decode kernel ignores its output's strides.
    if out.shape[-1] != value.shape[-1] or not out.is_contiguous() or out.data_ptr() % 16:
        out = query.new_empty(*query.shape[:2], value.shape[-1])
    sinks = None if scoring.sinks is None else scoring.sinks.to(query.dtype)
    _without_python_loop(varlen_function())(
        q=loadable(query), k=key, v=value, out=out, softmax_scale=scale, s_aux=sinks, **options
    )
    return out if out.shape[-1] == value_size else out[..., -value_size:]


def can_write(key: torch.Tensor, key_cache: torch.Tensor, value_cache: torch.Tensor) -> bool:
    """Whether Intel's cache write supports these caches.

    It knows two layouts: each token's heads end to end, or each key beside its value.
    """
    head_size = key.shape[-1]
    if key_cache.dtype not in (key.dtype, *FP8_FORMATS) or key_cache.stride() != value_cache.stride():
        return False
    if key_cache.shape != value_cache.shape:
        return False
    if key_cache.stride()[2:] == (head_size, 1):
        return True
    beside = value_cache.data_ptr() == key_cache.data_ptr() + head_size * key_cache.element_size()
    return beside and key_cache.stride(3) == 1 and head_size * key.element_size() % 16 == 0


def write_cache(write: CacheWrite) -> None:
    key, value, key_cache, value_cache, slots, scoring = write
    _interface()
    if len(slots) == 0:
        return
    cache_format = FP8_FORMATS.get(key_cache.dtype, "auto")
    if cache_format == "auto":
        scales: tuple = (key.new_empty((), dtype=torch.float32),) * 2  # required, and never read
    else:
        scales = _scales(scoring, key.device)
        key_cache, value_cache = key_cache.view(torch.uint8), value_cache.view(torch.uint8)
    key, value = (rows if rows[0].is_contiguous() else rows.contiguous() for rows in (key, value))
    torch.ops._C_cache_ops.reshape_and_cache_flash(
        key, value, key_cache, value_cache, slots.long().contiguous(), cache_format, *scales
    )


def _scales(scoring: Scoring, device: torch.device) -> tuple[torch.Tensor, ...]:
    # Filled on the device, because a graph cannot capture a copy from the host.
    return scoring.device_scales or tuple(
        torch.full((), scale, dtype=torch.float32, device=device)
        for scale in (scoring.k_scale, scoring.v_scale)
    )
