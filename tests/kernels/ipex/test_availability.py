"""Beside the wrong torch, the ipex kernel explains itself without importing IPEX."""

import sys

import pytest
import torch

from vllm_attn_plugin import Visibility, attention
from vllm_attn_plugin.kernels.route import FallbackError, get_kernel

MODULE = "intel_extension_for_pytorch"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a release of IPEX on the path. Importing it fails, as the real one does on a later torch."""

    def install(version, torch_version):
        monkeypatch.setattr(torch, "__version__", torch_version)
        if version:
            (tmp_path / f"{MODULE}.py").write_text("raise AttributeError('it was imported')")
            (folder := tmp_path / f"{MODULE}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {MODULE}\nVersion: {version}\n")
            monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("version", "torch_version", "device", "reason"),
    [
        ("2.8.0", "2.14.0+xpu", "cpu", "(installed: 2.8.0) ended at torch 2.8, and this is torch 2.14.0+xpu"),
        (None, "2.14.0", "cpu", "(installed: none) ended at torch 2.8"),
        (None, "2.8.0", "cpu", "needs intel-extension-for-pytorch 2.8, and none is installed"),
        ("2.7.0", "2.8.0", "cpu", "2.7.0 is installed"),
        ("2.8.10+xpu", "2.8.0", "xpu", "it takes CPU tensors"),
        ("2.8.0", "2.8.0", "cpu", "failed with AttributeError: it was imported"),
    ],
)
def test_the_cause_is_named(install, version, torch_version, device, reason):
    install(version, torch_version)
    assert reason in get_kernel("ipex").unavailable(torch.device(device))
    assert MODULE not in sys.modules


def test_attention_warns_once_and_falls_back_or_fails_in_strict_mode(install, caplog):
    install("2.8.0", "2.14.0")
    ones, batch = torch.ones(3, 1, 16), [Visibility(3, 3)]
    for _ in range(2):
        torch.testing.assert_close(attention(ones, ones, ones, batch, kernel="ipex"), ones)
    (warning,) = caplog.messages
    assert "ended at torch 2.8" in warning and "use the xpu kernel" in warning
    with pytest.raises(FallbackError, match=r"ended at torch 2\.8"):
        attention(ones, ones, ones, batch, kernel="ipex", strict=True)
