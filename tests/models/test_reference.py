"""Reading a model's attention from its code in transformers."""

import json
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from tests.support import checkpoints
from vllm_attn_plugin.models import comparison, reader
from vllm_attn_plugin.models.checkpoint import Checkpoint
from vllm_attn_plugin.models.identity import Component, LayerId
from vllm_attn_plugin.models.spec import Direction, MaskRule, ScoreOptions
from vllm_attn_plugin.visibility.latent import LatentRule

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
    "Gemma4ForConditionalGeneration": (  # with no vision tower, its types still mark no prompt
        {"text_config": GEMMA4_TEXT, "audio_config": {}},
        {MaskRule(window=16, spans=True, clamp_spans=True): 5, MaskRule(): 1},
    ),
    "PaliGemmaForConditionalGeneration": ({}, {MaskRule(bidirectional_prompt=True): 18}),
    "CLIPModel": ({}, {MaskRule(): 12}),  # it cannot run without an image
    "JambaForCausalLM": ({"num_hidden_layers": 8}, {MaskRule(): 1}),
}


def read(architecture, **fields):
    config = getattr(transformers, architecture).config_class(**fields, architectures=[architecture])
    return read_config(json.loads(config.to_json_string()))


def read_config(fields, length=512, **options):
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        return reader.read_reference(Checkpoint(folder, **options), length)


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


def test_a_flag_that_only_flash_attention_reads():
    layer = read("GemmaModel", **TWO_LAYERS, use_bidirectional_attention=True).layers[0]
    assert (layer.spec.mask, layer.flagged_bidirectional) == (MaskRule(), True)


@pytest.mark.parametrize(
    "architecture",
    ["LlamaModel", "Qwen3Model", "Gemma3TextModel", "CohereModel", "GPT2Model", "GPTNeoXModel"],
)
def test_the_factor_on_queries_survives_norms_and_rotations(architecture):
    assert [layer.input_scale for layer in read(architecture, **TWO_LAYERS).layers] == [1, 1]


def test_a_window_too_long_to_read_is_unknown_where_it_could_matter():
    fields = checkpoints.MISTRAL | {"sliding_window": 2**21}
    assert [read_config(fields, length).layers[0].reach_is_known for length in (2**21, 2**22)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "irrelevant",
    [
        {"pad_token_id": 10**6},
        {"hidden_act": "only_vllm_has_it"},
        {"max_new_tokens": 0, "num_return_sequences": 2, "cache_implementation": "none of them"},
        {"return_dict": False, "output_hidden_states": True},
        {"attn_implementation": "flash_attention_2"},
        {"quantization_config": {"quant_method": "unheard of"}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_is_irrelevant_to_attention_cannot_fail_a_reading(irrelevant):
    reading = read_config(checkpoints.MISTRAL | irrelevant)
    assert reading.masks == [MaskRule(window=4)] * 4, reading.problem


def test_transformers_is_left_as_it_was():
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as attentions

    before = dict(masks), dict(attentions), dict(vars(transformers.PreTrainedModel))
    assert read("MistralModel", **TWO_LAYERS).layers
    assert (dict(masks), dict(attentions), dict(vars(transformers.PreTrainedModel))) == before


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


def test_an_indexers_choice_is_read_and_one_that_cannot_be_followed_is_not():
    own, shared = read("GlmMoeDsaForCausalLM", num_hidden_layers=2, index_topk_pattern="FS").layers
    assert (own.spec.latent, shared.spec.latent) == (LatentRule(2048), LatentRule(2048, shares_list=True))
    assert (own.indexer_positions.layout.value, own.positions.first_channel) == ("pairs", 192)
    assert "chooses all of" in read("DeepseekV32ForCausalLM", num_hidden_layers=1, index_topk=10**4).problem


@pytest.mark.parametrize(
    ("architecture", "count", "windows"),
    [
        ("DoryForCausalLM", 8, {4: 1024, 6: None, 12: 1024, 14: None}),  # vLLM counts each MLP as a layer
        ("BeamForCausalLM", 2, {0: 512, 1: None}),  # vLLM keeps one RoPE for all layers
    ],
)
def test_a_checkpoint_that_vllm_reads_into_a_class_of_its_own(architecture, count, windows, monkeypatch):
    vllms_class = getattr(pytest.importorskip("vllm.transformers_utils.configs"), architecture[:4] + "Config")
    fields = {"n_input_layers": 1, "n_output_layers": 1, "num_hidden_layers": count}
    fields = getattr(transformers, architecture).config_class(**fields).to_dict()
    config = vllms_class.from_dict(dict(fields))
    monkeypatch.setitem(transformers.CONFIG_MAPPING._extra_content, config.model_type, vllms_class)
    reading = read_config(fields, engine_config=config).renumbered(config.num_hidden_layers)
    layers = {
        index: reading.counterpart(LayerId(Component.TEXT, index), config.head_dim, False)
        for index in windows
    }
    assert {index: layer.spec.mask.window for index, layer in layers.items()} == windows


def test_a_checkpoint_in_another_format_gets_no_default_window():
    config = transformers.PreTrainedConfig.from_dict({"model_type": "mistral", **TWO_LAYERS})
    assert "not in transformers' format" in read_config(checkpoints.MISTRAL, engine_config=config).problem


def test_a_layout_that_only_the_engine_understands_gets_no_default_window():
    original = {"model_type": "mistral", "thinker_config": TWO_LAYERS | {"sliding_window": 9}}
    config = transformers.MistralConfig(**original["thinker_config"])
    assert read_config(original, engine_config=config).masks == [MaskRule(window=9)] * 2


def test_spans_are_unknown_where_only_the_language_model_could_be_read(monkeypatch):
    def fail(*args, **kwargs):
        raise ImportError("its tower needs another package")

    monkeypatch.setattr(transformers.PaliGemmaModel, "forward", fail)
    layer = read("PaliGemmaForConditionalGeneration", hidden_size=1024).layers[0]
    built = layer.with_mask(MaskRule(bidirectional_prompt=True)).spec
    assert comparison.not_compared(built, layer) == ("spans", "bidirectional_prompt")
    assert comparison.mismatches(built, layer, 512) == []
