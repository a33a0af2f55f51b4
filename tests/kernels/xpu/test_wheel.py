"""What the plugin learns of the installed wheel. `XPU_STANDIN_RELEASE` picks which."""

import struct
from itertools import product

import pytest

from tests.kernels.xpu.steps import CPU, HALF
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.xpu import inventory, wheel

pytestmark = pytest.mark.only_on("xpu")

BOTH = (False, True)


def assert_agrees_with_the_standin():
    from xpu_standin.compiled import has_decode, has_prefill

    for size, group, block, sinks in product(range(8, 513, 8), (8, 9), (None, 16, 32, 64, 128), BOTH):
        layer = LayerShape(CPU, HALF, HALF, group, 1, size, size, block, sinks=sinks)
        for mask in inventory.Mask:
            flags = (layer.paged, mask is inventory.Mask.CAUSAL, mask is inventory.Mask.WINDOW, sinks)
            assert inventory.has_prefill(layer, mask) == has_prefill(size, *flags), (layer, mask)
        for window in BOTH * layer.paged:
            assert inventory.has_decode(layer, window) == has_decode(group, size, block, window, sinks), layer


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty folder, in which the package now seems to lie."""
    monkeypatch.setattr("vllm_xpu_kernels.flash_attn_interface.__file__", str(tmp_path / "interface.py"))
    wheel.installed.cache_clear()
    yield tmp_path
    wheel.installed.cache_clear()


def test_the_installed_wheel_is_read(caplog):
    from xpu_standin import RELEASE

    assert wheel.installed.__wrapped__().version == RELEASE
    assert_agrees_with_the_standin()
    assert not caplog.messages


def test_a_wheel_that_names_no_kernel_is_taken_for_the_tested_one(folder, caplog):
    from xpu_standin import RELEASE

    (folder / "libattn_kernels_xe_2.so").write_bytes(b"stripped")
    assert wheel.installed().libraries == (wheel.tested_library(),)
    assert "do not name their attention kernels" in caplog.text
    if RELEASE == wheel.TESTED_VERSION:
        assert_agrees_with_the_standin()


def test_a_wheel_never_seen_before_is_read_too(folder):
    """It has a new generation, a new bucket, a new option, and nothing else."""
    names = [
        "_ZN4vllm3xpu3xe420policy_dispatch_implI20chunk_policy_head160Lb1ELb0ELb1ELb1ELb0ELb0ELb0EEEvi",
        "_ZN4vllm3xpu3xe420policy_dispatch_implI20chunk_policy_head128Lb1ELb0ELb1ELb1ELb0ELb0ELb1EEEvi",
        "_Z27decode_policy_dispatch_implI26decode_policy_qpacked_headIN4cute1CILi16EEENS2_ILi512EEES3_E"
        "Lb0ELb1ELb0EEvi",
    ]
    table = "\0".join(["", *names, ""]).encode()
    headers = struct.pack("<40sQ12xH2x4xI16xQQ24x", b"\x7fELF\x02", 64, 1, 3, 128, len(table))
    (folder / "libattn_kernels_xe_4.so").write_bytes(headers + table)
    layers = {size: LayerShape(CPU, HALF, HALF, 1, 1, size, size, 64, sinks=True) for size in (128, 136, 192)}
    assert [size for size in layers if inventory.has_prefill(layers[size], inventory.Mask.WINDOW)] == [136]
    assert inventory.has_decode(LayerShape(CPU, HALF, HALF, 9, 1, 512, 512, 16), windowed=True)
