"""The reference reads quantised checkpoints.

The CPU has no kernel for these formats, so the engine runs a twin that holds the same values unquantised.
"""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import quantised, tiny_models
from tests.support.engines import engine
from vllm_attn_plugin.cli.verify import model_check


def compared(tmp_path, monkeypatch, form, config, part="self_attn", build=tiny_models.qwen3, spoil=None):
    build(twin := tmp_path / "twin")
    shutil.copytree(twin, folder := tmp_path / "quantised")
    held = load_file(folder / "model.safetensors")
    stored = dict(held := {name: each.clone() for name, each in held.items()})
    for name in [name for name, each in held.items() if part in name and each.dim() > 1]:
        tensors, held[name] = form(stored.pop(name))
        stored |= {name.removesuffix("weight") + last: each for last, each in tensors.items()}
    if spoil:
        held[spoil] = held[spoil] * 1.5
    for path, tensors in ((twin, held), (folder, stored)):
        save_file({name: each.contiguous() for name, each in tensors.items()}, path / "model.safetensors")
    if config is None:
        (folder / "quant_model_description.json").write_text("{}")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(fields | {"quantization_config": config} if config else fields)
    )

    def deployment(*arguments, own=model_check._deployment):
        found = own(*arguments)
        return replace(found, folder=folder, checkpoint=replace(found.checkpoint, name=str(folder)))

    monkeypatch.setattr(model_check, "_deployment", deployment)
    with engine(twin, dtype="bfloat16", max_model_len=64) as llm:
        return model_check.compare(llm, (), [])


@pytest.mark.parametrize("form", quantised.CONFIGS, ids=lambda form: form.__name__)
def test_a_right_block_passes_and_a_wrong_one_does_not(tmp_path, monkeypatch, form):
    spoil = "model.layers.1.self_attn.o_proj.weight"
    build = lambda folder: tiny_models.qwen3(folder, initializer_range=0.05)  # noqa: E731
    found = compared(tmp_path, monkeypatch, form, quantised.CONFIGS[form], build=build, spoil=spoil)
    assert [block.ok for block in found.blocks] == [True, False], found


def unreadable(weight):
    return {"weight": weight.to(torch.uint8), "weight_scale": torch.ones(1)}, weight


def test_experts_in_any_format_leave_attention_comparable(tmp_path, monkeypatch):
    found = compared(tmp_path, monkeypatch, unreadable, {"quant_method": "novel"}, part="mlp")
    assert [block.ok for block in found.blocks] == [True, True]
    assert "stored as novel" in found.not_run[0]


def test_a_block_that_cannot_be_read_is_no_pass(tmp_path, monkeypatch):
    found = compared(tmp_path, monkeypatch, unreadable, {"quant_method": "novel"})
    assert {(block.ok, "stored as novel" in block.detail) for block in found.blocks} == {(None, True)}
