"""The platform on vLLM's real `XPUPlatform`. A process gets one platform, so its checks get a process."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.only_on("xpu")


def test_intels_kernels_alone_do_not_activate_it():
    import vllm_xpu_kernels  # noqa: F401
    from vllm.platforms import current_platform

    assert not current_platform.is_xpu()


def test_on_a_faked_xpu(pytestconfig):
    checks = Path(__file__).with_name("on_a_faked_xpu.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.platforms.xpu.fake_device", checks]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
