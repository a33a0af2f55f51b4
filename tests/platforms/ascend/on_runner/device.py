"""A pytest plugin that puts the real vllm-ascend on this process's CPU.

Only the device is faked: streams, pinned memory, CANN's packages and its operators. Attention's go to
the stand-in, and Triton kernels to the interpreter. The platform, patches, runner, allocator and model
states are the wheel's own.
"""

import os
import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import MagicMock

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from torch.overrides import TorchFunctionMode

from vllm_attn_plugin.patching.importing import when_imported

ROOT = Path(__file__).resolve().parents[4]
# Each release of vllm-ascend needs the vLLM of the same number.
WHEEL = ROOT / ".vendor" / f"vllm-ascend-{'.'.join(metadata.version('vllm').split('.')[:2])}"
WHEEL = WHEEL if WHEEL.is_dir() else WHEEL.with_name("vllm-ascend")
HAS_V1_RUNNER = (WHEEL / "vllm_ascend/worker/model_runner_v1.py").is_file()
WORKER = f"{__package__}.{'v1_worker' if HAS_V1_RUNNER else 'worker'}.Worker"
# What vllm-ascend imports for layers that these tests never run.
ABSENT = (
    *("triton.language.extra.cann", "triton.language.extra.cann.extension"),
    *("fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"),
    *("acl", "acl.rt", "vllm.cumem_allocator", "torch_npu.op_plugin.atb._atb_ops", "torch_npu.profiler"),
    *("scipy", "scipy.linalg", "scipy.optimize"),
)


def _inert(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock(name=name)


class _Unpinned(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(
            *args, **{name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        )


def _on_the_cpu(module):
    platform = module.NPUPlatform
    platform.device_type, platform.dispatch_key = "cpu", "CPU"
    platform.is_pin_memory_available = classmethod(lambda cls: False)
    platform.get_current_memory_usage = classmethod(lambda cls, device=None: 0)
    platform.get_device_total_memory = classmethod(lambda cls, device_id=0: 2**36)
    platform.mem_get_info = classmethod(lambda cls: (2**36, 2**36))
    platform.get_global_graph_pool = lambda self: torch.npu.graph_pool_handle()
    platform.get_device_communicator_cls = vars(module.Platform)["get_device_communicator_cls"]


if not metadata.version("vllm").startswith(("0.23.", "0.35.")):
    raise pytest.UsageError("No vllm-ascend here is for this vLLM. Use .venv-0.35 or .venv-0.23.")
# vllm-ascend writes its settings into the working directory, and its logs under HOME.
_HOME = TemporaryDirectory()
os.environ.update(HOME=_HOME.name, HF_HOME=HF_HOME)
os.environ.update(TRITON_INTERPRET="1", VLLM_PLUGINS="ascend,ascend_model,vllm_attn_plugin")
sys.path[:0] = [str(ROOT / "tests/standins/ascend"), str(WHEEL)]

import torch_npu  # noqa: E402

torch.npu = torch_npu.npu
torch_npu.__getattr__ = torch.npu.__getattr__ = _inert
torch.npu.is_available = lambda: False
torch_npu.limits.BY_THE_MANUAL = False
torch.npu.stream = lambda stream: nullcontext()
when_imported("vllm_ascend.platform", _on_the_cpu)
when_imported(
    "vllm_ascend.ops.triton.triton_utils",
    lambda module: vars(module).update(_NUM_AICORE=1, _NUM_VECTORCORE=1, _UB_SIZE_BYTES=2**17),
)
# It would set the level of every logger anew for each configuration, in quadratic time.
when_imported(
    "vllm_ascend.logger",
    lambda module: setattr(module, "apply_ascend_log_level", lambda *args, **kwargs: None),
)
when_imported("vllm.triton_utils.importing", lambda module: setattr(module, "HAS_TRITON", True))

from vllm.platforms import current_platform  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402

import_module("transformers.modeling_utils")  # before it can take the placeholder for the real scipy
sys.modules.update({name: MagicMock(name=name, __spec__=MagicMock(), __version__="1.15") for name in ABSENT})
current_platform.pre_register_and_update()
load_general_plugins()  # as in vLLM, before the worker's module is imported


@pytest.fixture(autouse=True)
def eager_engine_on_its_runner(monkeypatch):
    from vllm import LLM

    monkeypatch.chdir(_HOME.name)
    monkeypatch.setattr("vllm.LLM", partial(LLM, enforce_eager=True, worker_cls=WORKER))
    with _Unpinned():
        yield
