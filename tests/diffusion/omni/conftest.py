import pytest


@pytest.fixture
def omni(monkeypatch):
    """The real vllm-omni, as yet without our plugin."""
    pytest.importorskip("vllm_omni")
    from tests.diffusion.omni.harness import Omni

    return Omni(monkeypatch)


@pytest.fixture
def served(omni, engine_kernel):
    """vllm-omni on the kernel under test, in strict mode."""
    omni.start(engine_kernel, strict=True)
    return omni


@pytest.fixture
def stock_xpu(omni, monkeypatch):
    """vllm-omni's XPU backend over vLLM's and Intel's real wrappers."""
    from vllm._xpu_ops import xpu_ops
    from vllm_omni.diffusion.attention.backends.utils import fa

    monkeypatch.setattr(fa, "flash_attn_varlen_func", xpu_ops.flash_attn_varlen_func)
    monkeypatch.setattr(fa, "HAS_FLASH_ATTN", True)
    omni.start("off", platform="xpu")
    omni.kernel = "xpu"
    return omni
