"""Which class and configuration are a checkpoint's reference."""

import json

import pytest

from tests.support import checkpoints as models
from tests.support.forecasts import DOMYN
from tests.support.remote_code import add_code
from vllm_attn_plugin.models.checkpoint import Checkpoint
from vllm_attn_plugin.models.reader import read_reference

transformers = pytest.importorskip("transformers")

from vllm_attn_plugin.models.resolution import NoReferenceError, resolve_reference  # noqa: E402

FULL, SLIDING = "full_attention", "sliding_attention"
QWEN3 = models.checkpoint(
    "Qwen3ForCausalLM", "qwen3", use_sliding_window=True, sliding_window=16, max_window_layers=1
)


@pytest.fixture
def folder(tmp_path):
    def write(fields):
        (made := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        (made / "config.json").write_text(json.dumps(fields))
        return made

    return write


@pytest.mark.parametrize(
    ("fields", "task", "auto"),
    [
        (models.MISTRAL | {"layer_types": [FULL] + [SLIDING] * 3}, "generate", "AutoModelForCausalLM"),
        (models.MISTRAL | {"architectures": ["LlamaForCausalLM"]}, "generate", "AutoModelForCausalLM"),
        (models.MISTRAL | {"architectures": None}, "generate", "AutoModelForCausalLM"),
        (models.MISTRAL, "embed", "AutoModel"),
        (models.MISTRAL, "classify", "AutoModelForSequenceClassification"),
        (models.GEMMA3, "generate", "AutoModelForImageTextToText"),
        (models.WHISPER, "generate", "AutoModelForSpeechSeq2Seq"),
    ],
)
def test_it_is_the_auto_classs_own_pick(folder, fields, task, auto):
    config = transformers.AutoConfig.from_pretrained(name := str(folder(fields)))
    reference = resolve_reference(Checkpoint(name, task))
    assert reference.model_class is getattr(transformers, auto)._model_mapping[type(config)]
    assert reference.config.to_dict() == config.to_dict()


def test_an_unknown_class_is_not_taken_for_its_model_type(folder):
    with pytest.raises(NoReferenceError, match="has no DomynEdgeForCausalLM"):
        resolve_reference(Checkpoint(str(folder(DOMYN))))


def turn_off(config):
    config.use_sliding_window = False
    return config


def narrow(config):
    config.text_config.sliding_window = 2
    return config


NARROW = models.GEMMA3 | {"text_config": models.GEMMA3["text_config"] | {"sliding_window": 2}}
TWO_LAYERS = {"num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("fields", "overrides", "meant"),
    [
        (QWEN3, {"use_sliding_window": False}, None),
        (QWEN3, turn_off, QWEN3 | {"use_sliding_window": False}),
        (QWEN3, {"max_window_layers": 3}, None),
        (QWEN3, {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, None),
        (models.MISTRAL, {"layer_types": [FULL] + [SLIDING] * 3}, None),
        (models.GEMMA3, {"text_config": {"sliding_window": 2}}, NARROW),
        (models.GEMMA3, narrow, NARROW),
        (QWEN3 | {"layer_types": [FULL] * 4}, TWO_LAYERS, QWEN3 | TWO_LAYERS | {"layer_types": [FULL] * 2}),
    ],
)
def test_an_override_acts_as_if_it_stood_in_the_file(folder, fields, overrides, meant):
    expected = transformers.AutoConfig.from_pretrained(folder(meant or fields | overrides))
    parsed = transformers.AutoConfig.from_pretrained(name := str(folder(fields)))
    for engine_config in (None, parsed) if overrides is not TWO_LAYERS else (None,):
        config = resolve_reference(Checkpoint(name, overrides=overrides, engine_config=engine_config)).config
        assert config.to_diff_dict() == expected.to_diff_dict()


def test_remote_code_runs_only_when_trusted(folder):
    made = folder(models.MISTRAL | {"architectures": ["Own"]})
    add_code(made, "Mistral", {"class MistralMLP": f"open({str(made / 'ran')!r}, 'w')\nclass MistralMLP"})
    assert "--trust-remote-code is off" in read_reference(Checkpoint(str(made)), 512).problem
    assert not (made / "ran").exists()
    assert read_reference(Checkpoint(str(made), trust_remote_code=True), 512).layers
    assert (made / "ran").exists()


@pytest.mark.parametrize(("offline", "unfinished"), [(False, True), (True, False)])
def test_a_hub_out_of_reach_is_not_a_model_without_code(folder, monkeypatch, offline, unfinished):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def unreachable(*args, **kwargs):
        raise OSError("We couldn't connect") from LocalEntryNotFoundError("it is not in the cache")

    monkeypatch.setattr("transformers.dynamic_module_utils.cached_file", unreachable)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    add_code(made := folder(models.MISTRAL), "Mistral", {})
    reading = read_reference(Checkpoint(str(made), trust_remote_code=True), 512)
    assert (reading.layers, reading.unfinished) == ((), unfinished)
