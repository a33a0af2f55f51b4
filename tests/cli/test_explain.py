import sys

import pytest

from tests.support import checkpoints
from tests.support.forecasts import FORECASTS
from tests.support.layers import plugin  # noqa: F401
from vllm_attn_plugin import settings


def test_each_kind_of_layer_is_drawn(explain):
    sliding, full = explain(checkpoints.GEMMA4, "--json").data["layers"]
    ((sliding_grid,), (full_grid,)) = sliding["grids"].values(), full["grids"].values()
    assert [sliding_grid[row] for row in (3, 8, 9)] == ["#########...", ".....####...", "......####.."]
    assert full_grid[3] == "####........"
    assert (sliding["count"], sliding["kernel"], full["head_size"]) == (3, "torch", 128)


def test_the_text_gives_the_models_own_window_and_the_reason(explain):
    code, out, _ = explain(checkpoints.MODERNBERT)
    assert code == 0
    assert "rule: bidirectional attention, a window of 65" in out
    assert "runs on the torch kernel, because this host has no accelerator" in out
    assert "    . . # # # # # # # . . .\n" in out


def test_the_error_that_start_up_would_give(explain):
    code, out, _ = explain(checkpoints.MODERNBERT, "--prefill-context-parallel-size", 2)
    assert code == 1
    assert "only its own shard" in out
    code, out, _ = explain(checkpoints.MISTRAL, "--attention-backend", "FLASH_ATTN")
    assert out.splitlines()[1].startswith("--attention-backend FLASH_ATTN needs kernels")


@pytest.mark.parametrize(
    ("field", "named"),
    [
        ({"sliding_window": -1}, "window must be"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"architectures": 5}, "\narchitectures 5: "),
    ],
)
def test_a_config_that_makes_no_sense(explain, field, named):
    outcome = explain(checkpoints.MISTRAL | field, "--json")
    assert outcome.code == 1
    assert named in "\n" + outcome.data["error"]


def test_what_was_read_what_vllm_builds_and_the_outcome(explain):
    sliding = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 3, "head_dim": 64}
    code, out, _ = explain(checkpoints.checkpoint("Qwen3ForCausalLM", "qwen3", **sliding))
    assert code == 0
    assert "mended (window): The model asks for a window of 16, and vLLM builds no window." in out
    assert "  the model asks for: causal attention, a window of 16\n  vLLM builds: causal attention\n" in out


def test_a_model_that_vllm_cannot_build_gets_its_error_and_a_cure(explain):
    masked = checkpoints.MODERNBERT | {"architectures": ["ModernBertForMaskedLM"]}
    code, out, _ = explain(masked, "--runner", "pooling")
    assert code == 1
    assert "Cannot resolve attention scaling" in out
    cure = out.split("--hf-overrides '")[1].split("'")[0]
    assert "sliding encoder" in explain(masked, "--runner", "pooling", "--hf-overrides", cure).out


@pytest.mark.parametrize("forecast", FORECASTS, ids=lambda each: f"{each.platform} {each.name}")
def test_another_platform_is_answered_from_here(explain, forecast):
    flags = ["--platform", forecast.platform.upper(), "--dtype", "bfloat16", "--json"]
    layers = explain(forecast.checkpoint, *flags).data["layers"]
    assert [(each["kernel"], *each["corrections"]) for each in layers] == forecast.selections


def test_a_layer_taken_for_speed_shows_its_scale_and_its_cost(explain):
    out = explain(checkpoints.GEMMA3, "--platform", "xpu", "--dtype", "bfloat16").out
    assert "  rule: causal attention, spans, a scale of 0.0625\n" in out
    assert out.count("  costs no feature of this deployment\n") == 2


def test_another_platforms_graphs_count_though_this_host_has_none(explain):
    flags = ["--platform=xpu", "--dtype=bfloat16", '--compilation-config={"cudagraph_mode": "FULL"}']
    assert "kernels lack full graphs of mixed batches" in explain(checkpoints.GEMMA3, *flags).out


def test_a_named_kernel_shows_what_it_costs(explain):
    flags = ["--platform=cuda", "--attention-backend=PLUGIN_TORCH"]
    assert "  costs full graphs\n" in explain(checkpoints.MISTRAL, *flags).out


def test_alibi_is_no_difference_without_weights(explain):
    data = explain(checkpoints.checkpoint("BloomForCausalLM", "bloom"), "--json").data
    assert (data["checked"], data["findings"]) == (True, [])


def test_an_unread_model_never_reads_as_checked(explain, monkeypatch):
    monkeypatch.setattr("vllm_attn_plugin.models.tracing.trace", lambda *args: 1 / 0)
    outcome = explain(checkpoints.checkpoint("BloomForCausalLM", "bloom"), "--json")
    data = outcome.data
    assert (outcome.code, data["checked"], data["layers"][0]["asked"]) == (3, False, None)
    assert "ALiBi" in data["layers"][0]["built"]
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    code, out, _ = explain(checkpoints.checkpoint("BloomForCausalLM", "bloom"))
    assert (code, "SKIP=unchecked lifts" in out) == (1, True)


def test_an_unknown_name_to_skip_gets_one_whole_line(explain, monkeypatch):
    monkeypatch.setenv(settings.SKIP_VARIABLE, "windw")
    code, _, err = explain(checkpoints.MISTRAL)
    assert code == 2
    assert err.startswith("vllm-attn: VLLM_ATTN_PLUGIN_SKIP names windw, which cannot be skipped. Use any of")
    assert err.endswith("xpu_stock_backend.\n")


def test_a_refusal_that_needs_an_image_is_foretold_and_names_its_cure(explain):
    flags = ["--platform=ascend", "--dtype=bfloat16", "--kv-cache-dtype=fp8"]
    full = {"text_config": checkpoints.GEMMA3["text_config"] | {"layer_types": ["full_attention"] * 4}}
    code, out, _ = explain(checkpoints.GEMMA3 | full, *flags)
    assert (code, "--language-model-only" in out) == (1, True)
    assert explain(checkpoints.GEMMA3 | full, *flags, "--language-model-only").code == 0


@pytest.mark.parametrize(
    ("flags", "named"),
    [(["--kv-cache-dtype", "fp8_inc"], "--kv-cache-dtype"), (["--block-size", "0"], "--block-size 0")],
)
def test_a_bad_option_is_named(explain, flags, named):
    code, out, err = explain(checkpoints.MISTRAL, *flags)
    assert code != 0
    assert named in out + err


@pytest.mark.only_on("ascend", "xpu")
def test_a_fallback_and_its_cause(explain, kernel, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_npu_3", None)  # which would fuse the cap
    monkeypatch.setenv(settings.BACKEND_VARIABLE, kernel)
    capped = checkpoints.checkpoint("Gemma2ForCausalLM", "gemma2", head_dim=64, num_hidden_layers=1)
    (layers,) = explain(capped, "--json", "--dtype", "bfloat16").data["layers"]
    assert layers["kernel"] == "torch"
    assert f"the {kernel} kernel cannot run all of this rule: it lacks soft cap" in layers["reason"]
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    assert "Strict mode forbids" in explain(capped, "--json", "--dtype", "bfloat16").data["error"]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
QWEN3 = checkpoints.checkpoint("Qwen3ForCausalLM", "qwen3", head_dim=128, rope_theta=1e6, rope_scaling=YARN)


@pytest.mark.parametrize(("platform", "found"), [("ascend", [("rotation", "mended")]), ("xpu", [])])
def test_a_vendors_rotation_is_known_without_its_package(explain, platform, found):
    data = explain(QWEN3, "--platform", platform, "--json").data
    assert [(each["name"], each["outcome"]) for each in data["findings"]] == found
    assert "positions" in data["compared"]


def test_what_is_left_to_verify_is_listed(explain):
    data = explain(checkpoints.GEMMA4, "--json").data
    assert {"window", "positions"} <= set(data["compared"])
    assert data["not_compared"] == ["towers", "projections and norms"]
    assert "left to `vllm-attn verify --model`: linear attention" in explain(checkpoints.QWEN3_5).out


def test_far_positions_are_measured_in_the_arithmetic_that_serves(explain):
    fields = {"head_dim": 64, "max_position_embeddings": 2**20, "dtype": "bfloat16", "pad_token_id": 0}
    data = explain(checkpoints.checkpoint("Llama4ForCausalLM", "llama4_text", **fields), "--json").data
    assert data.get("findings") == [], data
    assert "positions" in data["compared"]


def test_a_masked_language_model_gets_the_cure_that_works(explain):
    masked = checkpoints.MODERNBERT | {"architectures": ["ModernBertForMaskedLM"]}
    cure = '{"architectures": ["ModernBertModel"]}'
    assert cure in explain(masked).out
    assert explain(masked, "--hf-overrides", cure).code == 0
