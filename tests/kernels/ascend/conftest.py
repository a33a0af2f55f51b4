import pytest


@pytest.fixture
def npu():
    """The stand-in, with an empty log."""
    import flash_attn_npu_3  # noqa: F401  # what its import allocates is no layer's cost
    import torch_npu

    torch_npu.calls.clear()
    return torch_npu
