"""Hosts on which the kernel cannot run say why."""

import sys

import pytest
import torch

from vllm_attn_plugin import Visibility, attention
from vllm_attn_plugin.kernels.ascend import availability
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.kernels.route import FallbackError

CPU = torch.device("cpu")
ROWS = torch.ones(2, 1, 16, dtype=torch.float16)


def attend(**options):
    return attention(ROWS, ROWS, ROWS, [Visibility(2, 2)], **options)


@pytest.fixture
def broken_torch_npu(tmp_path, monkeypatch):
    """Fails as the real one does without CANN. The file that it returns shows whether it was imported."""
    (tmp_path / "torch_npu.py").write_text(
        "open(__file__ + '.imported', 'w').close()\n"
        "raise ImportError('Please source set_env.sh') from OSError('libhccl.so: no such file')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    availability._import_failure.cache_clear()
    yield tmp_path / "torch_npu.py.imported"
    availability._import_failure.cache_clear()


def test_a_failed_import_is_reported_once_with_its_real_cause(broken_torch_npu, caplog):
    with pytest.raises(FallbackError, match=r"set_env\.sh.*libhccl\.so"):
        attend(kernel="ascend", strict=True)
    for _ in range(2):
        assert torch.equal(attend(kernel="ascend"), ROWS)
    (warning,) = caplog.messages
    assert "libhccl.so" in warning


def test_a_host_that_does_not_ask_for_it_never_imports_it(broken_torch_npu, caplog):
    assert torch.equal(attend(strict=True), ROWS)
    assert not broken_torch_npu.exists() and not caplog.messages


@pytest.mark.only_on("ascend")
def test_the_310p_is_refused_by_name(npu, monkeypatch):
    assert KERNEL.unavailable(CPU) is None
    monkeypatch.setattr(npu.npu, "DEVICE_NAME", "Ascend310P3")
    with pytest.raises(FallbackError, match=r"Ascend 310P \(Ascend310P3\)"):
        attend(kernel="ascend", strict=True)


@pytest.mark.only_on("ascend")
def test_a_missing_device_or_operator_is_named(npu, monkeypatch):
    monkeypatch.setattr(npu.npu, "device_count", lambda: 0)
    assert "finds no NPU" in KERNEL.unavailable(CPU)
    monkeypatch.setattr(availability, "OPERATORS", ("npu_of_a_later_release",))
    assert "lacks npu_of_a_later_release" in KERNEL.unavailable(CPU)
