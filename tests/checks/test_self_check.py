"""The start-up self-check passes what is right, and catches each sabotaged stand-in."""

from dataclasses import replace

import pytest
import torch

from tests.support.sabotage import FAULTS, sabotage
from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.self_check import SelfCheck
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.route import FallbackError, choose_route, get_kernel, resolve
from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule, ScoreOptions


@pytest.fixture(autouse=True)
def quick_cache_writes(device, monkeypatch):
    if device.type == "cpu":  # the interpreter runs a program for each token
        monkeypatch.setattr(type(get_kernel("triton")), "write_cache", Kernel.write_cache)


def spec_with(names, paged=True, window=7):
    has = names.split().__contains__
    direction = Direction(tuple(each for each in Direction.BY_SEQUENCE.value if has(each.name)))
    return LayerSpec(
        mask=MaskRule(direction, window if has("WINDOW") else None, has("SPANS"), keeps_prompt=has("PREFIX")),
        scores=ScoreOptions(None, 30.0 if has("SOFTCAP") else None, has("SINKS"), has("ALIBI")),
        num_heads=2,
        num_kv_heads=1,
        head_size=64,
        value_size=32 if has("VALUE_SIZE") else 64,
        dtype=torch.float16,
        kv_dtype=torch.float8_e5m2 if has("FP8") else torch.float16,
        cached=paged,
        block_size=128,
    )


def engine_caches(spec, device):
    def caches(blocks):
        return torch.zeros(blocks, 128, 1, 64 + spec.value_size, dtype=spec.kv_dtype, device=device).split(
            64, -1
        )

    return caches


@pytest.mark.parametrize(
    ("names", "paged"),
    [
        ("CAUSAL WINDOW SPANS SINKS", True),
        ("CAUSAL BIDIRECTIONAL DEVICE_FLAGS WINDOW", True),
        ("CAUSAL WINDOW PREFIX SOFTCAP ALIBI FP8", True),
        ("BIDIRECTIONAL", True),
        ("CAUSAL VALUE_SIZE", True),
        ("BIDIRECTIONAL WINDOW", False),
        ("CAUSAL BIDIRECTIONAL SPANS", False),
    ],
)
def test_a_right_kernel_passes_and_draws_no_random_number(kernel, device, names, paged, caplog):
    spec, state = spec_with(names, paged, window=100), torch.random.get_rng_state()
    kernel = resolve(kernel, device, strict=True)
    with torch.device("meta"):
        SelfCheck().route(kernel, spec, device, strict=False, caches=engine_caches(spec, device))
    assert "self-check" not in caplog.text
    assert torch.equal(state, torch.random.get_rng_state())


@pytest.mark.only_on("ascend", "xpu")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_once_and_the_next_kernel_takes_over(kernel, device, fault, monkeypatch, caplog):
    monkeypatch.delenv("TRITON_INTERPRET")
    sabotage(monkeypatch, kernel, fault)
    kernel = resolve(kernel, device, strict=True)
    route = SelfCheck().route(kernel, spec_with("CAUSAL WINDOW SINKS"), device, strict=False)

    def kernel_for(strict, **changes):
        return choose_route(
            kernel, replace(route.shape, **changes), route.features, strict, route.faults
        ).kernel

    assert kernel_for(strict=False, block_size=256).name == "torch"
    assert route.cache_writer.name == "torch"
    assert kernel_for(strict=True, head_size=128, value_size=128) is kernel
    (warning,) = caplog.messages
    assert FAULTS[fault] in warning


@pytest.mark.only_on("ascend", "xpu")
def test_a_fault_is_an_error_when_strict_unless_the_check_is_off(kernel, device, monkeypatch):
    sabotage(monkeypatch, kernel, "window one key too wide")
    arguments = (resolve(kernel, device, strict=True), spec_with("CAUSAL WINDOW"), device)
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")
    SelfCheck().route(*arguments, strict=True)
    monkeypatch.delenv(settings.SELF_CHECK_VARIABLE)
    with pytest.raises(FallbackError, match=r"row 7 of .*window=7.* saw keys 0..7 instead of 1..7"):
        SelfCheck().route(*arguments, strict=True)


def break_kernel(monkeypatch, name, change):
    kernel = get_kernel(name)
    lower = get_kernel("torch").lower
    monkeypatch.setattr(type(kernel), "lower", lambda _, batch, *others: lower(change(batch), *others))
    return kernel


def test_a_kernel_that_raises_is_replaced(device, monkeypatch, caplog):
    kernel = break_kernel(monkeypatch, "triton", lambda batch: 1 / 0)
    route = SelfCheck().route(kernel, spec_with("CAUSAL"), device, strict=False)
    assert "raised ZeroDivisionError" in caplog.text
    assert route.kernel.name == "torch"


def test_the_layers_own_window_is_tried(device, monkeypatch):
    kernel = break_kernel(
        monkeypatch, "triton", lambda batch: replace(batch, window=batch.window.clip(max=2048))
    )
    with pytest.raises(FallbackError, match=r"saw keys 2045..4092 instead of 0..4092"):
        SelfCheck().route(kernel, spec_with("CAUSAL WINDOW", window=4096), device, strict=True)


def test_start_up_fails_when_the_last_kernel_is_wrong(device, monkeypatch):
    kernel = break_kernel(monkeypatch, "torch", lambda batch: replace(batch, causal=~batch.causal))
    with pytest.raises(RuntimeError, match=r"failed its self-check.*No kernel is left"):
        SelfCheck().route(kernel, spec_with("CAUSAL"), device, strict=False)
