"""Times a dummy model of DeepSeek V3.2's shape in real vLLM, on XPU's sparse kernel and then on ours.

python -m tools.latent_engine. It needs a CUDA GPU, and runs without graphs, as an XPU does. The model has
four layers and no experts, and a stub takes the indexer's place, which favours attention.
"""

import json
import os
import tempfile
import time

import pytest
import torch
import transformers

# Requests, and each one's prompt and answer.
LOADS = {
    "prefill, 8,192 tokens": (1, 8192, 1),
    "decode, 1 row": (1, 4096, 64),
    "decode, 32 rows": (32, 4096, 64),
}
NATIVE = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")


def seconds(llm, requests, prompt, answer):
    """Prompts are cached beforehand, unless they are what is timed."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": [row + 1] * prompt} for row in range(requests)]
    times = []
    for tokens in (1, answer, answer, answer):
        if answer == 1:
            llm.reset_prefix_cache()
        start = time.perf_counter()
        llm.generate(
            prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False
        )
        times.append(time.perf_counter() - start)
    return min(times[1:])


def start(folder):
    from vllm import LLM

    from tests.support import latent_on_triton

    patch = pytest.MonkeyPatch()
    latent_on_triton.portable_model(patch, latent_on_triton.spreading)
    latent_on_triton.on_xpus_backend(patch)
    shape = {
        "num_hidden_layers": 4,
        "first_k_dense_replace": 4,
        "vocab_size": 1024,
        "max_position_embeddings": 16384,
    }
    transformers.DeepseekV32Config(**shape, architectures=["DeepseekV32ForCausalLM"]).save_pretrained(folder)
    return LLM(
        folder,
        dtype="bfloat16",
        load_format="dummy",
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=64,
        max_num_seqs=32,
        max_num_batched_tokens=2048,
        kv_cache_memory_bytes=2**31,
        gpu_memory_utilization=0.1,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
        ir_op_priority=dict.fromkeys(NATIVE, ["native"]),  # noqa: RUF024
    )


def compare(llm):
    from vllm_attn_plugin.engine.state import state_of
    from vllm_attn_plugin.platforms.xpu.latent_choice import choose_kernels

    config = llm.llm_engine.vllm_config
    stock = {name: seconds(llm, *load) for name, load in LOADS.items()}
    choose_kernels(config, torch.device("cuda", 0))
    (selection,) = {layer.selection for layer in state_of(config).layers.values()}
    assert selection.kernel == "triton", selection
    times = {name: {"XPU's, s": stock[name], "ours, s": seconds(llm, *load)} for name, load in LOADS.items()}
    print(json.dumps(times, indent=1))


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        compare(start(folder))
