"""Who serves a layer, by our variable and vllm-omni's own settings."""

import pytest
import torch

from tests.diffusion.oracle import assert_matches, expected, random_inputs, span_mask
from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.route import FallbackError

OURS = "vllm_attn_plugin.diffusion.backend"
STOCK = "vllm_omni.diffusion.attention.backends"
INTEL_MAX = 13136561920


def server(layer):
    """Our kernel's name, or the stock backend's module."""
    module = layer.attn_backend.__module__
    return layer.attention.kernel.name if module == OURS else module.removeprefix(f"{STOCK}.")


def test_auto_replaces_the_devices_kernel(omni, engine_kernel):
    omni.start(engine_kernel, auto=True, strict=True)
    assert server(omni.layer()) == engine_kernel
    inputs, spans = random_inputs(1, 8, 8), [[(3, 6)]]
    assert_matches(omni.attend(inputs, full_attn_spans=spans), expected(*inputs, span_mask(spans, 8, 8)))


@pytest.mark.parametrize(
    ("variable", "platform", "asked", "wanted"),
    [
        (None, "cuda", None, "flash_attn"),
        (None, "rocm", "FLASH_ATTN", "flash_attn"),
        (" ", "xpu", None, "triton"),
        ("auto", "xpu", "flash_attn", "triton"),
        ("auto", "xpu", "FLASH_ATTN_HUB", "triton"),
        ("auto", "unspecified", "auto", "torch"),
        ("auto", "npu", "auto", "sdpa"),  # no kernel of ours is available
        ("auto", "xpu", "TORCH_SDPA", "sdpa"),
        ("off", "xpu", None, "flash_attn"),
        ("off", "npu", "TORCH_SDPA", "sdpa"),
        (" Torch ", "cuda", None, "torch"),
        ("triton", "xpu", "FLASH_ATTN", "triton"),
    ],
)
def test_the_variable_selects(omni, monkeypatch, variable, platform, asked, wanted):
    from vllm_omni.diffusion.attention.selector import get_attn_backend_for_capability

    if asked:
        monkeypatch.setenv("DIFFUSION_ATTENTION_BACKEND", asked)
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")  # slow in Triton's interpreter
    omni.start(variable, platform=platform)
    layer = omni.layer()
    assert server(layer) == wanted
    # Sequence parallelism asks by another route, before any layer exists.
    with omni.configured() as config:
        found = get_attn_backend_for_capability("self", config.diffusion_attention_config)
        assert found is layer.attn_backend or asked == "FLASH_ATTN_HUB"  # it resolves no alias


def test_off_changes_nothing(omni):
    from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum
    from vllm_omni.platforms import current_omni_platform

    omni.start("off", platform="xpu")
    layer = omni.layer()
    assert not DiffusionAttentionBackendEnum.FLASH_ATTN.is_overridden()
    assert not hasattr(layer._forward_impl, "__wrapped__")
    assert not hasattr(current_omni_platform.get_diffusion_attn_backend_cls, "__wrapped__")


def test_one_line_says_what_was_chosen_even_if_loaded_twice_and_late(omni, monkeypatch):
    from vllm_attn_plugin import entry_points
    from vllm_attn_plugin.engine.log import logger

    omni.start("off", platform="xpu")
    assert server(omni.layer()) == "flash_attn"  # the selector remembers this
    lines = []
    monkeypatch.setattr(logger, "info_once", lambda text, *values: lines.append(text % values))
    monkeypatch.delenv(settings.BACKEND_VARIABLE)
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")  # slow in Triton's interpreter
    entry_points.register_diffusion()
    entry_points.register_diffusion()
    assert server(omni.layer()) == server(omni.layer()) == "triton"
    (line,) = lines
    assert "own backend, and on our triton kernel where that would be wrong" in line
    assert "the xpu kernel is unavailable" in line


def test_an_unknown_value_stops_start_up(omni):
    with pytest.raises(ValueError, match="auto, off, ascend"):
        omni.start("bogus")


def test_a_role_may_keep_another_backend_unless_a_kernel_is_named(omni):
    config = {"diffusion_attention_config": {"per_role": {"cross": {"backend": "TORCH_SDPA"}}}}
    omni.start("torch", auto=True, platform="xpu")
    assert [server(omni.layer(role=role, config=config)) for role in ("self", "cross")] == ["torch", "sdpa"]
    omni.start("torch", platform="xpu")
    with pytest.raises(ValueError, match=r"BACKEND=torch conflicts with .* TORCH_SDPA \(DIFFUSION_ATTENTION"):
        omni.layer(role="cross", config=config)


@pytest.mark.parametrize("ours_first", [True, False])
def test_another_plugin_keeps_the_slot_unless_a_kernel_is_named(omni, monkeypatch, ours_first):
    from vllm_omni.diffusion.attention.backends import registry

    def other():
        slot = registry.DiffusionAttentionBackendEnum.FLASH_ATTN
        registry.register_diffusion_backend(slot, f"{STOCK}.sdpa.SDPABackend")

    loaders = [lambda: omni.start(platform="xpu"), other]
    for load in loaders if ours_first else reversed(loaders):
        load()
    assert server(omni.layer()) == "sdpa"
    omni.start("torch", platform="xpu")
    with pytest.raises(ValueError, match=r"BACKEND=torch conflicts with another plugin's \S+SDPABackend"):
        omni.layer()


@pytest.mark.parametrize(
    ("platform", "wanted"), [("unspecified", "torch"), ("npu", "sdpa"), ("cuda", "flash_attn")]
)
def test_an_unavailable_kernel_warns_once_and_means_auto(omni, caplog, platform, wanted):
    omni.start("ascend", platform=platform)
    assert server(omni.layer()) == server(omni.layer(head_size=128)) == wanted
    assert caplog.text.count("unavailable: importing torch_npu failed with ModuleNotFoundError") == 1
    omni.start("ascend", platform=platform, strict=True)
    with pytest.raises(FallbackError, match="torch_npu"):
        omni.layer()


@pytest.mark.only_on("xpu")
def test_a_layer_that_the_kernel_cannot_run_is_reported_when_it_is_built(omni):
    omni.start("xpu", strict=True)
    with pytest.raises(FallbackError, match="not float32"):
        omni.layer(torch.float32)


@pytest.mark.only_on("xpu")
@pytest.mark.parametrize(
    ("architecture", "asked", "wanted"),
    [
        (0, None, "xpu"),
        (0, "FLASH_ATTN", "xpu"),
        (0, "TORCH_SDPA", "sdpa"),
        (INTEL_MAX, None, "sdpa"),
        (INTEL_MAX, "FLASH_ATTN", "xpu"),
    ],
)
def test_auto_follows_the_real_xpu_platform(omni, monkeypatch, architecture, asked, wanted):
    from vllm_omni.platforms import current_omni_platform

    from vllm_attn_plugin import entry_points

    # Importing the platform changes both of these.
    monkeypatch.setattr(torch.accelerator, "get_memory_info", torch.accelerator.get_memory_info)
    monkeypatch.setenv("VLLM_XPU_USE_SAMPLER_KERNEL", "0")
    from vllm_omni.platforms.xpu.platform import XPUOmniPlatform

    class OnCpu(XPUOmniPlatform):
        get_torch_device = classmethod(lambda cls: torch.device("cpu"))

    omni.start("xpu", auto=True)
    monkeypatch.setattr(current_omni_platform, "__class__", OnCpu)
    monkeypatch.setattr(torch.xpu, "get_device_capability", lambda: {"architecture": architecture})
    monkeypatch.setenv("DIFFUSION_ATTENTION_BACKEND", asked or "auto")
    entry_points.register_diffusion()
    assert server(omni.layer()) == wanted


@pytest.mark.only_on("ascend")
@pytest.mark.parametrize(("mindie", "wanted"), [(False, "sdpa"), (True, "flash_attn")])
def test_auto_gives_way_on_the_310p_and_spans_that_would_be_ignored_are_refused(
    omni, monkeypatch, mindie, wanted
):
    import torch_npu

    monkeypatch.setattr(torch_npu.npu, "DEVICE_NAME", "Ascend310P3")
    omni.start(platform="npu", strict=True, mindie=mindie)
    assert server(omni.layer()) == wanted
    inputs, spans = random_inputs(1, 8, 8), [[(3, 6)]]
    mask = span_mask(spans, 8, 8)
    result = omni.attend(inputs, scale=1 / 8, full_attn_spans=spans, attn_mask=mask)
    assert_matches(result, expected(*inputs, mask, 1 / 8))
    with pytest.raises((NotImplementedError, ValueError), match="full_attn_spans"):
        omni.attend(inputs, full_attn_spans=spans)
