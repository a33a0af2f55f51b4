"""On a vLLM that is newer than any we tested: plain models start, and what cannot be proved is refused."""

import dataclasses
import inspect

import pytest
import torch

from tests.support import checkpoints, tiny_models
from tests.support.engines import assert_generates_like, engine, generate, token_prompts
from tests.support.layers import RealLayer, common_metadata, configure, on_another_platform, plugin  # noqa: F401
from vllm_attn_plugin import releases, settings

# ruff: noqa: F811


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr("vllm.__version__", "7.1.0.dev3+gabc")


@pytest.mark.parametrize(
    ("version", "is_newer"),
    [
        ("0.36.1", True),
        ("0.37.0rc1", True),
        ("1.0", True),
        ("0.36.0+xpu", False),
        ("0.36.0.post1", False),
        ("0.1.dev5", False),
        ("dev", False),
    ],
)
def test_which_versions_are_newer(monkeypatch, version, is_newer):
    monkeypatch.setitem(releases.NEWEST_TESTED, "vllm", "0.36.0rc1")
    monkeypatch.setattr(releases.metadata, "distributions", lambda name: [])
    monkeypatch.setattr("vllm.__version__", version)
    assert bool(releases.untested("vllm")) == is_newer


def test_a_plain_model_starts_with_one_warning(newer, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "7.2.0")
    reference = tiny_models.mistral(tmp_path)
    with engine(tmp_path) as llm:
        assert_generates_like(reference, generate(llm, token_prompts(40)))
    assert caplog.text.count("vllm 7.2.0 is newer than") == 1


def test_a_real_layer_that_is_wrong_there_stops_start_up(newer, tmp_path, monkeypatch):
    from vllm_attn_plugin.engine.backend.step import Step

    as_given = Step._batch_for  # as if the engine's metadata had changed its meaning
    monkeypatch.setattr(
        Step,
        "_batch_for",
        lambda step, mask, paged: as_given(step, dataclasses.replace(mask, window=None), paged),
    )
    tiny_models.mistral(tmp_path)
    with (
        pytest.raises(NotImplementedError, match=r"row 24 saw keys 0\.\.24.*SKIP=untested_release"),
        engine(tmp_path),
    ):
        pass


@pytest.mark.parametrize(
    ("checkpoint", "rule"),
    [
        (checkpoints.GEMMA4, "image spans"),
        (checkpoints.UNLIMITED_OCR, "prompt beside the window"),
        (checkpoints.DIFFUSION_GEMMA, "causal flags"),
    ],
)
def test_a_rule_that_rides_on_each_step_is_refused(newer, configure, monkeypatch, checkpoint, rule):
    with pytest.raises(
        NotImplementedError, match=rf"{rule} on it\. If `vllm-attn verify --model /.*SKIP=untested_release"
    ):
        configure(checkpoint)
    monkeypatch.setenv(settings.SKIP_VARIABLE, "untested_release")
    assert configure(checkpoint)


def test_not_without_images_nor_where_vllm_runs_it_alone(newer, configure, monkeypatch):
    assert configure(checkpoints.GEMMA4, language_model_only=True)
    on_another_platform(monkeypatch)
    assert configure(checkpoints.GEMMA4)


def test_verify_runs_what_start_up_refuses(newer, tmp_path, capsys, monkeypatch):
    from vllm_attn_plugin.cli.main import main

    monkeypatch.setenv(settings.SKIP_VARIABLE, "")  # which the command adds to
    tiny_models.gemma3(tmp_path)
    assert (
        main(["verify", "--model", str(tmp_path), "--dtype=float32", "--kv-cache-memory-bytes=100000000"])
        == 0
    )
    assert "an image span" in capsys.readouterr().out


def test_a_metadata_field_that_we_have_never_seen(configure, monkeypatch):
    common, layer = common_metadata([3], [3]), RealLayer(configure(checkpoints.QWEN2))
    fields = [("tree_mask", object, None), ("reach", int, 0), ("_cached", object, 1)]
    later = dataclasses.make_dataclass("Later", fields, bases=(type(common),))
    usual = {each.name: getattr(common, each.name) for each in dataclasses.fields(common) if each.init}
    assert layer.seen(later(**usual)) == layer.seen(common)
    for field in ({"tree_mask": torch.ones(3, 3)}, {"reach": 2}):
        with pytest.raises(NotImplementedError, match=f"field {next(iter(field))}, .*SKIP=unknown_option"):
            layer.seen(later(**usual, **field))


def test_a_layer_option_that_we_have_never_seen(configure, monkeypatch):
    from vllm.model_executor.layers.attention import Attention

    from vllm_attn_plugin.engine.patches.hooks import attention_layers

    original = inspect.unwrap(Attention.__init__)

    def later(layer, num_heads, head_size, scale, dilation=1, **options):
        original(layer, num_heads, head_size, scale, **options)

    monkeypatch.setattr(
        Attention, "__init__", lambda *given, **named: attention_layers._construct(later, *given, **named)
    )
    config = configure(checkpoints.QWEN2)
    RealLayer(config, dilation=1)
    with pytest.raises(NotImplementedError, match=r"option dilation, .*SKIP=unknown_option"):
        RealLayer(config, dilation=2)
