"""Reading a model's attention from its code in transformers."""

import os
import time
from collections import Counter

import pytest
import torch

from vllm_attn_plugin.models import reference
from vllm_attn_plugin.models.isolation import IsolatedError, run_isolated
from vllm_attn_plugin.models.spec import Direction, MaskRule, ScoreOptions

transformers = pytest.importorskip("transformers")

BOTH_WAYS, TWO_LAYERS = Direction.BIDIRECTIONAL, {"num_hidden_layers": 2}
GEMMA4_TEXT = {"num_hidden_layers": 6, "sliding_window": 16, "use_bidirectional_attention": "vision"}
# The fields of the configuration, and how many layers have each mask.
MASKS = {
    "Qwen3ForCausalLM": (
        TWO_LAYERS | {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
        {MaskRule(): 1, MaskRule(window=16): 1},
    ),
    "MistralModel": (TWO_LAYERS | {"is_causal": False, "sliding_window": 16}, {MaskRule(BOTH_WAYS, 17): 2}),
    "Llama4ForCausalLM": ({"num_hidden_layers": 4}, {MaskRule(chunk=8192): 3, MaskRule(): 1}),
    "Gemma3ForConditionalGeneration": (
        {"text_config": {"num_hidden_layers": 6}},
        {MaskRule(window=4096, spans=True, clamp_spans=True): 5, MaskRule(spans=True): 1},
    ),
    # Its `forward` makes Gemma 3's masks, and its `generate` these.
    "Gemma4UnifiedForConditionalGeneration": (
        {"text_config": GEMMA4_TEXT, "vision_config": {}},
        {MaskRule(window=16, spans=True, clamp_spans=True): 5, MaskRule(): 1},
    ),
    "Gemma4ForCausalLM": (  # which slices its masks
        GEMMA4_TEXT | {"num_hidden_layers": 12, "num_kv_shared_layers": 6},
        {MaskRule(window=16): 10, MaskRule(): 2},
    ),
    "HrmTextForCausalLM": (
        TWO_LAYERS | {"H_cycles": 1, "L_cycles": 1},
        {MaskRule(bidirectional_prompt=True): 4},
    ),
    "GemmaModel": (  # whose flag only flash attention and SDPA read
        TWO_LAYERS | {"use_bidirectional_attention": True},
        {MaskRule(bidirectional_prompt=True): 2},
    ),
    "PaliGemmaForConditionalGeneration": ({}, {MaskRule(bidirectional_prompt=True): 18}),
    "CLIPModel": ({}, {MaskRule(): 12}),  # it cannot run without an image
    "JambaForCausalLM": ({"num_hidden_layers": 8}, {MaskRule(): 1}),
}


def read(architecture, **fields):
    config = getattr(transformers, architecture).config_class(**fields)
    return reference.read_reference(config, architecture, False, 512)


@pytest.mark.parametrize("architecture", MASKS)
def test_masks(architecture):
    fields, expected = MASKS[architecture]
    reading = read(architecture, **fields)
    assert Counter(reading.masks) == expected, reading.problem


def test_score_options():
    assert read("Gemma2Model", **TWO_LAYERS).layers[0].spec.scores.softcap == 50
    assert read("GptOssForCausalLM", **TWO_LAYERS).layers[0].spec.scores.sinks
    layer = read("OPTForCausalLM", **TWO_LAYERS).layers[0]
    assert (layer.spec.scores.scale, layer.input_scale) == (1, 0.125)


def test_transformers_is_left_as_it_was():
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as attentions

    config = transformers.MistralConfig(**TWO_LAYERS)
    before = dict(masks), dict(attentions), config.to_dict(), config._attn_implementation
    assert reference.read_reference(config, "MistralModel", False, 512).layers
    assert (dict(masks), dict(attentions), config.to_dict(), config._attn_implementation) == before


@pytest.mark.parametrize(
    ("architecture", "fields", "factor"),
    [("BloomForCausalLM", {}, 1), ("FalconForCausalLM", {"alibi": True}, 0.125)],
    ids=["in its own scores", "in its mask"],
)
def test_alibi(architecture, fields, factor):
    layers = read(architecture, **TWO_LAYERS, hidden_size=256, num_attention_heads=4, **fields).layers
    assert [(layer.index, layer.spec.mask, layer.spec.scores) for layer in layers] == [
        (index, MaskRule(), ScoreOptions(0.125, alibi=True)) for index in range(2)
    ]
    assert layers[0].slopes == pytest.approx([factor / 4**head for head in (1, 2, 3, 4)], rel=0.01)


def test_scores_that_cannot_be_followed_are_unread(monkeypatch):
    softmax = torch.nn.functional.softmax
    monkeypatch.setattr("torch.nn.functional.softmax", lambda x, **options: softmax(x.tanh(), **options))
    assert "cannot be followed" in read("BloomForCausalLM").problem


def test_a_model_that_selects_its_keys_is_unread():
    assert "makes its masks by hand" in read("DeepseekV32ForCausalLM", num_hidden_layers=1).problem


@pytest.mark.parametrize(
    ("architecture", "count", "windows"),
    [
        ("DoryForCausalLM", 8, {4: 1024, 6: None, 12: 1024, 14: None}),  # vLLM counts each MLP as a layer
        ("BeamForCausalLM", 2, {0: 512, 1: None}),  # vLLM keeps one RoPE for all layers
    ],
)
def test_a_checkpoint_that_vllm_reads_into_a_class_of_its_own(architecture, count, windows):
    vllms_class = getattr(pytest.importorskip("vllm.transformers_utils.configs"), architecture[:4] + "Config")
    fields = {"n_input_layers": 1, "n_output_layers": 1, "num_hidden_layers": count}
    config = vllms_class.from_dict(getattr(transformers, architecture).config_class(**fields).to_dict())
    reading = reference.read_reference(config, architecture, False, 512)
    layers = {index: reading.counterpart(f"layers.{index}.attn", config.head_dim, False) for index in windows}
    assert {index: layer.spec.mask.window for index, layer in layers.items()} == windows


def test_a_checkpoint_in_another_format_gets_no_default_window():
    config = transformers.PreTrainedConfig.from_dict({"model_type": "mistral", **TWO_LAYERS})
    reading = reference.read_reference(config, "MistralForCausalLM", False, 512)
    assert "not in transformers' format" in reading.problem


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "modeling.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w')\n"
        "class Own(transformers.MistralModel):\n"
        "    def __init__(self, config):\n"
        "        config.sliding_window = 7\n"
        "        super().__init__(config)\n"
    )
    config = transformers.MistralConfig(**TWO_LAYERS, auto_map={"AutoModel": "modeling.Own"})
    config.name_or_path = str(tmp_path)
    assert "--trust-remote-code is off" in reference.read_reference(config, "Own", False, 512).problem
    assert not (tmp_path / "ran").exists()
    assert reference.read_reference(config, "Own", True, 512).masks == [MaskRule(window=7)] * 2


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda: time.sleep(60), "did not finish"),
        (lambda: os._exit(1), "ended its process"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_code_that_hangs_dies_or_raises(function, problem):
    with pytest.raises(IsolatedError, match=problem):
        run_isolated(function, 0.1 if "finish" in problem else 30)


def test_a_config_in_a_class_of_vllms_own_is_read():
    vllms = pytest.importorskip("vllm.transformers_utils.configs.kimi_linear")
    own = transformers.KimiLinearConfig(num_hidden_layers=5)
    config = vllms.KimiLinearConfig(**own.to_dict())
    assert config.linear_attn_config is None  # which transformers' class cannot take
    reading = reference.read_reference(config, "KimiLinearForCausalLM", False, 512)
    assert (reading.problem, len(reading.layers)) == (None, 1)
