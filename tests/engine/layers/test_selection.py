"""The variables, the flag and the backends' names, as the real engine meets them."""

import pickle

import pytest

from tests.support import checkpoints
from tests.support.layers import RealLayer
from vllm_attn_plugin import entry_points, settings
from vllm_attn_plugin.kernels.route import FallbackError


def backend_of(config):
    return RealLayer(config).layer.attn_backend.get_name()


@pytest.mark.parametrize("text", ["", "auto", " Torch "])
def test_the_cpu_gets_the_torch_backend(configure, monkeypatch, text):
    monkeypatch.setenv(settings.BACKEND_VARIABLE, text)
    assert backend_of(configure(checkpoints.MISTRAL)) == "PLUGIN_TORCH"


def test_an_unknown_value_is_raised_where_vllm_does_not_swallow_it(monkeypatch):
    from vllm import plugins

    monkeypatch.setenv(settings.BACKEND_VARIABLE, "bogus")
    monkeypatch.setattr(plugins, "plugins_loaded", False)
    assert entry_points.detect_platform().endswith("CpuPluginPlatform")
    with pytest.raises(ValueError, match=r"'bogus' is not valid\. Use one of: auto, off, ascend"):
        plugins.load_general_plugins()


@pytest.mark.parametrize("name", ["ascend", "xpu", "ipex"])
def test_an_unavailable_kernel_falls_back_with_one_warning_unless_strict(
    configure, monkeypatch, caplog, name
):
    assert backend_of(configure(checkpoints.MISTRAL, name)) == "PLUGIN_TORCH"
    assert sum(f"{name} kernel, which is unavailable" in message for message in caplog.messages) == 1
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    with pytest.raises(FallbackError, match="unavailable"):
        configure(checkpoints.MISTRAL, name)


def test_vllm_knows_our_variables(monkeypatch):
    from vllm import envs

    assert set(settings.VARIABLES) <= envs.environment_variables.keys()


def test_the_old_variable_gets_a_warning_that_names_the_new_ones(monkeypatch):
    from vllm_attn_plugin.engine.log import logger

    warnings = []
    monkeypatch.setattr(logger, "warning_once", lambda text, *values: warnings.append(text % values))
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "TRITON_ATTN")
    entry_points.register()
    assert f"Use --attention-backend or {settings.BACKEND_VARIABLE}" in warnings[0]


def test_another_plugin_keeps_the_custom_slot_in_either_order(configure):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    try:
        register_backend(AttentionBackendEnum.CUSTOM, "other_plugin.Backend")
        entry_points.register()
        assert pickle.loads(pickle.dumps(AttentionBackendEnum.CUSTOM)).get_path() == "other_plugin.Backend"
        assert backend_of(configure(checkpoints.MISTRAL, attention_backend="PLUGIN_TORCH")) == "PLUGIN_TORCH"
    finally:
        AttentionBackendEnum.CUSTOM.clear_override()


def test_a_name_that_two_plugins_claim_is_an_error_that_names_both():
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    try:
        register_backend(AttentionBackendEnum["PLUGIN_TORCH"], "other_plugin.Backend")
        with pytest.raises(RuntimeError, match=r"both vllm-attn-plugin and other_plugin\.Backend"):
            entry_points.register()
    finally:
        AttentionBackendEnum["PLUGIN_TORCH"].clear_override()


@pytest.fixture
def detection(monkeypatch):
    from vllm_attn_plugin.platforms import detection

    monkeypatch.setattr(detection, "DEVICE_FILES", ())
    assert entry_points.detect_platform() == detection.CPU_PLATFORM
    return detection


def test_the_cpu_platform_gives_way_to_any_other(detection, monkeypatch):
    from vllm import platforms

    with monkeypatch.context() as patch:
        patch.setitem(platforms.builtin_platform_plugins, "cuda", lambda: "vllm.platforms.cuda.CudaPlatform")
        assert entry_points.detect_platform() is None
    for found, ours in (("other.Platform", None), (None, detection.CPU_PLATFORM)):
        monkeypatch.setattr(
            detection, "load_plugins_by_group", lambda _, found=found: {"other": lambda: found}
        )
        assert entry_points.detect_platform() == ours
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "off")
    assert entry_points.detect_platform() is None


def test_the_cpu_platform_hides_no_broken_driver(detection, monkeypatch, tmp_path):
    (tmp_path / "davinci0").touch()
    monkeypatch.setattr(detection, "DEVICE_FILES", [f"{tmp_path}/davinci[0-9]*"])
    assert entry_points.detect_platform() is None
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "torch")
    assert entry_points.detect_platform() == detection.CPU_PLATFORM
