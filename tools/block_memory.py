"""The peak memory of the block comparison, for blocks of DeepSeek V3's size: python -m tools.block_memory

Each case has a checkpoint of attention weights alone, and a made-up record of 8,192 rows for each layer.
"""

import resource
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from vllm_attn_plugin.blocks.comparison import compare_blocks
from vllm_attn_plugin.blocks.record import Record, RecordedBlock, RecordedStep, RowFile
from vllm_attn_plugin.blocks.reference import Deployment, run_apart
from vllm_attn_plugin.models.checkpoint import Checkpoint

ROWS = 8192
CASES = ((1, 8), (3, 256))  # layers, and experts


def write_case(folder, layers, experts):
    config = transformers.DeepseekV3Config(
        num_hidden_layers=layers, n_routed_experts=experts, first_k_dense_replace=0
    )
    config.architectures = ["DeepseekV3ForCausalLM"]
    config.save_pretrained(folder)
    weights, blocks = DeepseekV3Attention(config, 0).bfloat16().state_dict(), []
    for index in range(layers):
        name = f"model.layers.{index}.self_attn"
        save_file({f"{name}.{last}": each for last, each in weights.items()}, folder / f"{index}.safetensors")
        rows = RowFile(folder / name, config.hidden_size, torch.bfloat16)
        rows.write(0, torch.randn(ROWS, config.hidden_size))
        blocks.append(RecordedBlock(name, True, files={"input": rows, "output": rows}))
    inputs = {"input_ids": torch.ones(1, ROWS, dtype=torch.long)}
    return Record("a long prompt", ROWS - 1, [RecordedStep(0, ROWS)], blocks, inputs)


def peak_gib(folder, record):
    deployment = Deployment(Checkpoint(str(folder), "generate"), folder, torch.bfloat16)
    results = compare_blocks(deployment, [record], lambda text: None)
    assert {result.reached for result in results} == {ROWS}, results
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    for layers, experts in CASES:
        with tempfile.TemporaryDirectory() as name:
            record = run_apart(partial(write_case, Path(name), layers, experts))
            peak = run_apart(partial(peak_gib, Path(name), record))
        print(f"{layers} layers of {experts} experts: {peak:.1f} GiB", flush=True)
