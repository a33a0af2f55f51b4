"""What the table and the series say of real layers, whoever serves them."""

from types import SimpleNamespace

import pytest

from tests.support import checkpoints
from tests.support.layers import RealLayer
from vllm_attn_plugin.checks.route_table import Verdict


def reported(config):
    from vllm_attn_plugin.engine.report.metrics import measurements_of
    from vllm_attn_plugin.engine.report.routes import worker_report

    report = worker_report(SimpleNamespace(vllm_config=config, rank=0))
    rows = [" ".join(line.split()) for line in str(report).splitlines()]
    return rows, {(each.series, *each.labels): each.value for each in measurements_of(report) if each.value}


def test_a_kernel_that_failed_its_self_check_is_not_named_as_running(configure, monkeypatch):
    monkeypatch.setattr("vllm_attn_plugin.kernels.triton.kernel.TritonKernel.lower", lambda *_: 1 / 0)
    rows, series = reported(RealLayer(configure(checkpoints.QWEN2, "triton")).config)
    assert rows[1] == "1 causal, 2/2 heads of 64 torch failed fallback: triton was wrong"
    assert series.keys() >= {("layers", "torch"), ("fallback_layers", "self_check")}
    assert ("self_check_layers", "passed") not in series


def test_a_mend_is_named(configure):
    config = configure(checkpoints.MISTRAL, "torch")
    RealLayer(config, index=0, per_layer_sliding_window=9)
    rows, series = reported(config)
    assert rows[1] == "1 causal, window 4, 2/2 heads of 64 torch passed mended: window"
    assert series["mended_layers", "window"] == 1


@pytest.fixture
def on_stock(configure):
    """A configuration with one layer, handed to a backend that the CPU platform could not build."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    real = RealLayer(configure(checkpoints.QWEN2, "torch"))
    real.layer.impl, real.layer.attn_backend = SimpleNamespace(), TritonAttentionBackend
    return real.config


def test_a_stock_layer_has_passed_only_if_it_was_probed(on_stock):
    from vllm_attn_plugin.engine.state import state_of

    assert reported(on_stock)[0][1] == "1 causal, 2/2 heads of 64 stock:TRITON_ATTN not run"
    state_of(on_stock).probed = {"layers.0.attn": Verdict.PASSED}
    assert reported(on_stock)[0][1].endswith("stock:TRITON_ATTN passed")


def test_a_latent_layer_names_none_of_our_kernels(on_stock):
    from vllm_attn_plugin.engine.state import state_of

    state_of(on_stock).layers.clear()  # it lists only dense layers
    assert not any("torch" in row for row in reported(on_stock)[0])
