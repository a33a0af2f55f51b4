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
def stock_xpu(omni):
    """vllm-omni's XPU backend over vLLM's and Intel's real wrappers."""
    omni.start("off", platform="xpu")
    omni.kernel = "xpu"
    return omni
