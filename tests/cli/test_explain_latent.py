"""`explain` on latent models at their real sizes, and on quantised checkpoints, for each platform."""

import json

import pytest
import transformers

from tests.support import checkpoints, latent_models
from tests.support.layers import plugin  # noqa: F401

STATED = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}


def real(family, **fields):
    config = getattr(transformers, f"{family}Config")(architectures=[f"{family}ForCausalLM"], **fields)
    return json.loads(config.to_json_string()) | STATED | FP8


@pytest.mark.parametrize(
    ("family", "platform", "rule"),
    [
        ("DeepseekV3", "cuda", "latent"),
        ("DeepseekV32", "ascend", "latent, the best 2048 keys"),
        ("GlmMoeDsa", "xpu", "latent, the best 2048 keys"),
        ("DeepseekV4", "xpu", "latent, the best 512 groups of 4"),
    ],
)
def test_each_family_is_checked(explain, family, platform, rule):
    outcome = explain(real(family), "--platform", platform, "--max-model-len", 4096, "--json")
    assert outcome.code == 0, outcome.out
    assert any(rule in kind["asked"] and kind["kernel"] is None for kind in outcome.data["layers"])
    assert {"scale", "positions", "top_k"} <= set(outcome.data["compared"])


def test_v41_is_checked_against_its_configuration_and_refused_on_xpu(explain):
    from tests.support.deepseek_v4.checkpoints import V41_FILE

    code, out, _ = explain(V41_FILE, "--platform", "ascend")
    assert code == 0, out
    assert "Checked: the model's configuration, since transformers has no code for it," in out
    assert "no XPU path for DeepSeek V4.1" in explain(V41_FILE, "--platform", "xpu").out


@pytest.mark.parametrize(("platform", "mends"), [("ascend", ["rotation"]), ("xpu", [])])
def test_ascend_gives_yarn_to_v4s_layers_without_groups(explain, platform, mends):
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    layers = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128]}
    published = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "rope_scaling": yarn,
    }
    checkpoint = real("DeepseekV4", **layers) | published | layers
    del checkpoint["rope_parameters"]
    outcome = explain(checkpoint, "--platform", platform, "--max-model-len", 4096, "--json")
    assert outcome.code == 0, outcome.out
    assert [(each["name"], each["outcome"]) for each in outcome.data["findings"]] == [
        (each, "mended") for each in mends
    ]


def tiny(family, **fields):
    return real(family, **latent_models.SHAPE | fields)


@pytest.mark.parametrize(
    ("checkpoint", "words"),
    [
        (tiny("DeepseekV3", rope_interleave=False), "in halves, and vLLM builds"),
        (
            tiny("DeepseekV3", llama_4_scaling={"original_max_position_embeddings": 64, "beta": 0.1}),
            "Pass --max-model-len 64",
        ),
    ],
    ids=["halves", "scaled queries"],
)
def test_what_ascends_fused_layers_cannot_follow_is_refused(explain, checkpoint, words):
    code, out, _ = explain(checkpoint, "--platform", "ascend")
    assert code == 1
    assert words in out


def test_a_fixed_top_k_is_refused_where_it_matters(explain, monkeypatch):
    monkeypatch.setattr("vllm_attn_plugin.platforms.ascend.release.fixed_top_k", lambda: 2048)
    checkpoint = tiny("DeepseekV32", **latent_models.INDEX)
    assert "pass --max-model-len 24" in explain(checkpoint, "--platform", "ascend").out
    assert explain(checkpoint, "--platform", "ascend", "--max-model-len", 24).code == 0


@pytest.mark.parametrize(
    ("checkpoint", "flags"),
    [
        (checkpoints.QWEN2 | FP8, []),
        (checkpoints.GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}, []),
        (checkpoints.QWEN2, ["--quantization", "ascend"]),
    ],
    ids=["fp8", "mxfp4", "ascend"],
)
def test_a_quantised_checkpoint_is_checked_for_ascend(explain, checkpoint, flags):
    outcome = explain(checkpoint, "--platform", "ascend", *flags)
    assert outcome.code == 0, outcome.out


def test_a_checkpoint_that_quantises_its_cache_gets_start_ups_refusal(explain, tmp_path):
    assert explain(checkpoints.GEMMA3, "--platform", "ascend").code == 0
    (tmp_path / "my model" / "quant_model_description.json").write_text('{"kv_cache_type": "C8"}')
    code, out, _ = explain(checkpoints.GEMMA3, "--platform", "ascend")
    assert code == 1
    assert "a checkpoint that quantises its KV cache" in out


def test_a_configuration_that_vllm_cannot_build_is_not_blamed_on_the_host(explain, monkeypatch):
    from vllm.model_executor.model_loader import utils

    monkeypatch.setattr(utils, "initialize_model", lambda vllm_config: None * 2)
    code, out, _ = explain(checkpoints.QWEN2)
    assert code == 1
    assert "vLLM cannot build this configuration" in out
