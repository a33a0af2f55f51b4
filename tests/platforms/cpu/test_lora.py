"""LoRA on the CPU platform, against transformers with the adapter merged in."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support import tiny_models
from tests.support.engines import TOLERANCE, engine, generation_error, token_prompts

vllm = pytest.importorskip("vllm")

RANK = 8
TARGETS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]


def adapt(base, folder, seed):
    """Saves a random adapter, and returns a copy of `base` with it merged in."""
    torch.manual_seed(seed)
    merged, weights = copy.deepcopy(base), {}
    for name, layer in merged.named_modules():
        if name.endswith(tuple(TARGETS)):
            down, up = torch.randn(RANK, layer.in_features) / 8, torch.randn(layer.out_features, RANK) / 8
            weights[f"base_model.model.{name}.lora_A.weight"] = down
            weights[f"base_model.model.{name}.lora_B.weight"] = up
            layer.weight.data += up @ down
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged


def test_two_adapters_and_the_base_model_share_a_batch(tmp_path):
    from vllm.lora.request import LoRARequest

    base = tiny_models.mistral(tmp_path)
    references = [adapt(base, tmp_path / "1", 1), base, adapt(base, tmp_path / "2", 2)]
    adapters = [LoRARequest("1", 1, str(tmp_path / "1")), None, LoRARequest("2", 2, str(tmp_path / "2"))]
    greedy = vllm.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=4)
    with engine(tmp_path, enable_lora=True, max_loras=2, max_num_batched_tokens=48) as llm:
        outputs = llm.generate(token_prompts(40, 30, 20), greedy, lora_request=adapters, use_tqdm=False)
    assert max(map(generation_error, outputs, references)) < TOLERANCE["float32"]
    assert generation_error(outputs[0], base) > 0.1
