"""The rotary tables of vllm-ascend's own classes for DeepSeek V4 and V4.1. No operator of theirs runs."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from vllm_ascend.ops import rope_dsv4

from tests.platforms.ascend.on_runner.built import built_in_worker
from tests.support.deepseek_v4 import checkpoints
from vllm_attn_plugin import settings
from vllm_attn_plugin.blocks.matching import attention_blocks
from vllm_attn_plugin.engine.state import state_of


class NoExperts(torch.nn.Module):
    def __init__(self, *args, **options):
        super().__init__()
        self.router = SimpleNamespace(tid2eid=None, bias_vl=None)


@pytest.fixture
def built(tmp_path, monkeypatch):
    """The model in `tmp_path` as the worker builds it, and what the plugin knows of it."""

    def look(worker, model):
        return model, state_of(worker.vllm_config)

    for family in ("v4", "v41"):  # the stand-in has no experts
        monkeypatch.setattr(f"vllm_ascend.models.deepseek_{family}.model.FusedMoEFactory", NoExperts)
    # This module registers an operator for NPUs alone.
    head = SimpleNamespace(configure_deepgemm_lmhead=lambda *args, **options: None)
    monkeypatch.setitem(sys.modules, "vllm_ascend.models.deepseek_v41.deepgemm_lmhead", head)
    monkeypatch.setattr(rope_dsv4, "_ROPE_STATE", rope_dsv4.RopeGlobalState())
    return partial(built_in_worker, tmp_path, look, max_model_len=2048, skip_tokenizer_init=True)


def findings(state):
    assert (state.unchecked_reason, {"positions", "the indexer's positions"} & {*state.not_compared}) == (
        None,
        set(),
    )
    return [(finding.name, finding.outcome.value) for finding in state.findings]


def gap(reference, layer, kind):
    """Between the values that the vendor's builders hand a layer's operators, and transformers'."""
    positions, name = torch.arange(2048), f"model.layers.{layer}.self_attn.attn"
    served = (each[name][:, 0, 0] for each in rope_dsv4.get_cos_and_sin_dsa(positions))
    expected = reference.model.rotary_emb(torch.zeros(1), positions[None], kind)
    return max((a - b[0].repeat_interleave(2, -1)).abs().max() for a, b in zip(served, expected, strict=True))


@pytest.mark.parametrize("skipped", [False, True], ids=["mended", "skipped"])
def test_v4s_layers_without_groups_get_no_yarn(built, tmp_path, monkeypatch, skipped):
    reference = checkpoints.v4(tmp_path, compress_ratios=[0, 4, 128, 0])
    monkeypatch.setenv(settings.SKIP_VARIABLE, "rotation" * skipped)
    model, state = built()
    assert findings(state) == [("rotation", "skipped" if skipped else "mended")]
    assert [bool(layer.findings) for layer in state.layers.values()] == [True, False, False, True]
    assert [gap(reference, layer, "main") < 1e-3 for layer in (0, 3)] == [not skipped] * 2
    assert gap(reference, 1, "compress") < 1e-3
    assert [name for name, _ in attention_blocks(model)] == list(state.layers)  # which `verify` records


def test_a_table_that_layers_with_other_rules_share_is_refused(built, tmp_path):
    checkpoints.v4(tmp_path, compress_rope_theta=1e4)
    with pytest.raises(NotImplementedError, match="other frequencies"):
        built()


@pytest.mark.parametrize("is_spoiled", [False, True], ids=["as released", "with a wrong base"])
def test_v41(built, tmp_path, monkeypatch, is_spoiled):
    def frequencies(
        width,
        length,
        original,
        base,
        *args,
        own=rope_dsv4.ComplexExpRotaryEmbedding.precompute_freqs_cis,
        **options,
    ):
        return own(width, length, original, base * (1 + is_spoiled), *args, **options)

    checkpoints.v41(tmp_path)
    monkeypatch.setattr(
        rope_dsv4.ComplexExpRotaryEmbedding, "precompute_freqs_cis", staticmethod(frequencies)
    )
    _, state = built(language_model_only=True, hf_overrides={"engram_layer_ids": []})
    assert set(findings(state)) == ({("rotation", "mended")} if is_spoiled else set())
