import pytest


@pytest.fixture
def npu():
    """The stand-in, with an empty log."""
    import torch_npu

    torch_npu.calls.clear()
    return torch_npu
