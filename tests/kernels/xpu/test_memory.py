"""The memory benchmark, which counts bytes and so gives the same figures on any machine."""

import pytest

from tests.kernels.xpu.steps import CPU
from vllm_attn_plugin.cli.bench import memory
from vllm_attn_plugin.kernels import piecewise
from vllm_attn_plugin.kernels.route import get_kernel

pytestmark = pytest.mark.only_on("xpu")


@pytest.mark.parametrize("capped", [True, False])
def test_it_tells_capped_tables_from_a_row_for_each_piece(monkeypatch, capped):
    monkeypatch.setattr(memory, "LENGTH", 2600)
    if not capped:
        monkeypatch.setattr(piecewise, "TABLE_ENTRIES", 2**40)
    report = memory.report(get_kernel("xpu"), CPU)
    assert report.ok == capped, report.text
    assert all(result["skipped"] is None for result in report.data["results"])
