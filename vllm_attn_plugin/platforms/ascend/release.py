"""What the installed vllm-ascend does. If none is installed, the answers are the tested release's."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from importlib import resources
from importlib.util import find_spec
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from vllm_attn_plugin.engine.log import logger

ATTENTION_MODULE, IMPL = "vllm_ascend.attention.attention_v1", "AscendAttentionBackendImpl"
DECODER_METHOD, ENCODER_METHOD = "forward_fused_infer_attention", "_forward_encoder_attention"

_WINDOW = 8


def has_file(path: str, when_absent: bool = True) -> bool:
    """Whether vllm-ascend has this file. `when_absent` is the tested release's answer."""
    if find_spec("vllm_ascend") is None:
        return when_absent
    return resources.files("vllm_ascend").joinpath(path).is_file()


def file_has(path: str, text: str) -> bool:
    if not has_file(path, when_absent=False):
        return False
    return text.encode() in resources.files("vllm_ascend").joinpath(path).read_bytes()


def updates_any_backend() -> bool:
    """Whether a replay gives new lengths to every backend's calls. 0.29 and 0.30 do so only for their own."""
    if find_spec("vllm_ascend") is None:
        return True
    # Only a replay on a device would show it, so read the source. Source that we do not recognise counts as
    # no.
    replays_tasks = file_has("worker/v2/aclgraph_utils.py", "if self.graphs[desc].tasks:")
    return replays_tasks and not file_has("utils.py", "use_updatable_graph")


def is_310p() -> bool:
    """Whether vllm-ascend was built for the 310P. Each build is for one chip, so this needs no device."""
    if not has_file("_build_info.py", when_absent=False):
        return False
    from vllm_ascend import _build_info

    chip = getattr(_build_info, "__device_type__", getattr(_build_info, "__soc_version__", ""))
    return "310P" in chip.upper()


def is_950() -> bool:
    if not has_file("device/device_config.py", when_absent=False):
        return False
    from vllm_ascend.device import device_config

    return device_config.is_950()


def has_decoder_method(module: ModuleType) -> bool:
    return hasattr(getattr(module, IMPL, None), DECODER_METHOD)


def takes_span_steps() -> bool:
    """Whether vllm-ascend's backend still has the method at which `ascend_span_steps` diverts a step."""
    return (module := sys.modules.get(ATTENTION_MODULE)) is None or has_decoder_method(module)


def widens_causal_windows() -> bool | None:
    """Whether a row sees one key too many. None if the release does something that we do not know."""
    # If the backend is not imported, this is not a worker. Assume the fault: each worker checks again.
    if (module := sys.modules.get(ATTENTION_MODULE)) is None:
        return True
    # A band includes both its ends. Layers with sinks take another path.
    reaches = {_arguments(module, DECODER_METHOD, sinks).get("pre_tokens", 0) for sinks in (False, True)}
    return {_WINDOW: True, _WINDOW - 1: False}.get(reaches.pop()) if len(reaches) == 1 else None


def drops_encoder_windows() -> bool | None:
    """Whether an encoder's operator is told nothing of the window. None if its code is unknown to us."""
    if (module := sys.modules.get(ATTENTION_MODULE)) is None:
        return True
    arguments = _arguments(module, ENCODER_METHOD, False)
    if "head_num" in arguments and arguments.get("atten_mask") is None:
        return True
    band = [arguments.get(name) for name in ("sparse_mode", "pre_tockens", "next_tockens")]  # sic
    return False if band == [4, _WINDOW - 1, _WINDOW - 1] else None


class _Called(Exception):
    """Carries an operator's arguments out of the method that called it."""


class _Operators:
    """Stands in for `torch_npu`. Its first call raises, with the arguments."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return self._stop

    def _stop(self, *args: Any, **kwargs: Any) -> None:
        raise _Called(kwargs)


@cache
def _arguments(module: ModuleType, method: str, sinks: bool) -> dict[str, Any]:
    """What the unpatched `method` passes to its operator for one token of a windowed layer. Nothing runs."""
    rows = torch.zeros(1, 1, 64, device="cpu")
    try:
        impl = object.__new__(getattr(module, IMPL))
        vars(impl).update(sliding_window=_WINDOW, sinks=rows[0, :, 0] if sinks else None, attn_type="decoder")
        vars(impl).update(num_heads=1, num_kv_heads=1, head_size=64, scale=1.0, enable_hamming_sparse=False)
        step = module.AscendMetadata(
            attn_state=module.AscendAttentionState.PrefillNoCache,
            actual_seq_lengths_q=[1],
            causal=method == DECODER_METHOD,
        )
        original = inspect.unwrap(getattr(type(impl), method))
        scope = {"torch_npu": _Operators(), "_EXTRA_CTX": SimpleNamespace(capturing=False)}
        dry_run = FunctionType(original.__code__, original.__globals__ | scope, method, original.__defaults__)
        dry_run(impl, rows, rows, rows, step, rows)
    except _Called as call:
        return call.args[0]
    except Exception as error:  # code that we have not seen may raise anything
        logger.warning("vllm-attn-plugin cannot tell what vllm-ascend's %s does: %r.", method, error)
    return {}


def fixed_top_k() -> int | None:
    """How many keys its indexer chooses whatever the model says. Only a device could show it by running."""
    return 2048 if file_has("device/device_op.py", "sparse_count=2048") else None
