"""The start-up self-check passes what is right, and catches each sabotaged stand-in."""

from dataclasses import replace

import pytest
import torch

from tests.support.sabotage import FAULTS, sabotage
from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.kernels.selection import FallbackError, cache_writer, get_kernel, resolve, route
from vllm_attn_plugin.kernels.self_check import self_check
from vllm_attn_plugin.visibility.features import Feature

OF_SCORES = {Feature.SOFTCAP, Feature.SINKS, Feature.ALIBI, Feature.FP8}


@pytest.fixture(autouse=True)
def quick_cache_writes(device, monkeypatch):
    if device.type == "cpu":  # the interpreter runs a program for each token
        monkeypatch.setattr(type(get_kernel("triton")), "write_cache", Kernel.write_cache)


def layer_with(names, device, paged=True):
    features = frozenset(Feature[name] for name in names.split())
    kv_dtype = torch.float8_e5m2 if Feature.FP8 in features else torch.float16
    return Layer(
        device, torch.float16, kv_dtype, 2, 1, 64, 128 if paged else None, features & OF_SCORES
    ), features


def engine_caches(layer):
    def caches(blocks):
        return torch.zeros(blocks, 128, 1, 128, dtype=layer.kv_dtype, device=layer.device).split(64, -1)

    return caches


@pytest.mark.parametrize(
    ("names", "paged"),
    [
        ("CAUSAL WINDOW SPANS SINKS", True),
        ("CAUSAL BIDIRECTIONAL DEVICE_FLAGS WINDOW", True),
        ("CAUSAL WINDOW PREFIX SOFTCAP ALIBI FP8", True),
        ("BIDIRECTIONAL", True),
        ("BIDIRECTIONAL WINDOW", False),
        ("CAUSAL BIDIRECTIONAL SPANS", False),
    ],
)
def test_a_right_kernel_passes_and_draws_no_random_number(kernel, device, names, paged, caplog):
    layer, features = layer_with(names, device, paged)
    state, window = torch.random.get_rng_state(), 100 if Feature.WINDOW in features else None
    kernel = resolve(kernel, device, strict=True)
    with torch.device("meta"):
        self_check(kernel, layer, features, window=window, strict=False, caches=engine_caches(layer))
    assert "self-check" not in caplog.text
    assert torch.equal(state, torch.random.get_rng_state())


@pytest.mark.only_on("ascend", "xpu")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_once_and_the_next_kernel_takes_over(kernel, device, fault, monkeypatch, caplog):
    monkeypatch.delenv("TRITON_INTERPRET")
    sabotage(monkeypatch, kernel, fault)
    layer, features = layer_with("CAUSAL WINDOW SINKS", device)
    kernel = resolve(kernel, device, strict=True)
    self_check(kernel, layer, features, strict=False)
    assert route(kernel, replace(layer, block_size=256), features, strict=False).name == "torch"
    assert cache_writer(kernel, layer).name == "torch"
    assert route(kernel, replace(layer, head_size=128), features, strict=True) is kernel
    (warning,) = caplog.messages
    assert FAULTS[fault] in warning


@pytest.mark.only_on("ascend", "xpu")
def test_a_fault_is_an_error_when_strict_unless_the_check_is_off(kernel, device, monkeypatch):
    sabotage(monkeypatch, kernel, "window one key too wide")
    arguments = (resolve(kernel, device, strict=True), *layer_with("CAUSAL WINDOW", device))
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")
    self_check(*arguments, strict=True)
    monkeypatch.delenv(settings.SELF_CHECK_VARIABLE)
    with pytest.raises(FallbackError, match=r"row 7 of .*window=7.* saw keys 0..7 instead of 1..7"):
        self_check(*arguments, strict=True)


def break_kernel(monkeypatch, name, change):
    kernel = get_kernel(name)
    lower = get_kernel("torch").lower
    monkeypatch.setattr(type(kernel), "lower", lambda _, batch, *others: lower(change(batch), *others))
    return kernel


def test_a_kernel_that_raises_is_replaced(device, monkeypatch, caplog):
    kernel = break_kernel(monkeypatch, "triton", lambda batch: 1 / 0)
    self_check(kernel, *layer_with("CAUSAL", device), strict=False)
    assert "raised ZeroDivisionError" in caplog.text
    assert route(kernel, *layer_with("CAUSAL", device), strict=False).name == "torch"


def test_the_layers_own_window_is_tried(device, monkeypatch):
    kernel = break_kernel(
        monkeypatch, "triton", lambda batch: replace(batch, window=batch.window.clip(max=2048))
    )
    with pytest.raises(FallbackError, match=r"saw keys 2053..4100 instead of 5..4100"):
        self_check(kernel, *layer_with("CAUSAL WINDOW", device), window=4096, strict=True)


def test_start_up_fails_when_the_last_kernel_is_wrong(device, monkeypatch):
    kernel = break_kernel(monkeypatch, "torch", lambda batch: replace(batch, causal=~batch.causal))
    with pytest.raises(RuntimeError, match=r"failed its self-check.*No kernel is left"):
        self_check(kernel, *layer_with("CAUSAL", device), strict=False)
