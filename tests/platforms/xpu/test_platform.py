"""Without an XPU, the platform stays off. `on_platform/` tests it on a faked one."""

import pytest

pytestmark = pytest.mark.only_on("xpu")


def test_intels_kernels_alone_do_not_activate_it():
    import vllm_xpu_kernels  # noqa: F401
    from vllm.platforms import current_platform

    assert not current_platform.is_xpu()
