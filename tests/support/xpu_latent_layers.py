"""Probes XPU's own latent layers and builders, interpreted on the CPU, once our kernel is behind them.

Run as a module, with a folder. vLLM must find Triton as it is imported, so this needs a process of its own.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import pytest
import torch

from tests.support import latent_models, latent_on_triton
from tests.support.deepseek_v4 import checkpoints, surroundings
from tests.support.engines import engine, generate, generation_error, token_prompts
from vllm_attn_plugin.engine.layers import Selection
from vllm_attn_plugin.engine.probe.layer_probe import probe_model
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.kernels.latent import in_torch
from vllm_attn_plugin.platforms.cpu.policy import CpuPolicy
from vllm_attn_plugin.platforms.xpu import latent_choice, latent_stock

OPTIONS = {"max_num_seqs": 2, "kernel_config": {"enable_jit_warmup": False}}


def chosen_and_probed(llm):
    latent_choice.choose_kernels(config := llm.llm_engine.vllm_config, torch.device("cpu"))
    return {
        "kernels": [layer.selection.kernel for layer in state_of(config).layers.values()],
        "probed": [f"{each.verdict} {each.text}".strip() for each in llm.collective_rpc(probe_model)[0]],
    }


def v32(folder, patch):
    from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonImpl

    latent_on_triton.portable_model(patch)
    latent_on_triton.on_xpus_backend(patch)
    patch.setattr(SparseMLACommonImpl, "record_logical_topk_ready", lambda impl: None)  # it needs a stream
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
    model = latent_models.v32(folder, **heads, num_hidden_layers=1, index_topk=128)
    with engine(folder, "triton", dtype="float16", block_size=64, **OPTIONS) as llm:
        found = chosen_and_probed(llm)
        outputs = generate(llm, token_prompts(3, 9), 2)
    return found | {"gap": max(generation_error(output, model, use_cache=False) for output in outputs)}


def v4(folder, patch):
    from vllm.models.deepseek_v4.xpu import model, xpu_sparse
    from vllm.v1.worker.workspace import init_workspace_manager

    surroundings.for_v4(patch)
    patch.setattr(model, "DeepseekV4XPUAttention", xpu_sparse.DeepseekV4XPUAttention)
    patch.setattr(torch.xpu, "Event", torch.cuda.Event)
    patch.setattr(CpuPolicy, "select_latent", lambda *arguments: Selection(None, "as on an XPU"))
    patch.setattr("vllm.platforms.current_platform.num_compute_units", lambda index: 4, raising=False)
    patch.setattr(latent_stock, "_attend", in_torch.attend)  # the interpreter cannot multiply bfloat16
    patch.setattr("vllm.v1.attention.backends.mla.sparse_swa.get_mla_metadata", lambda: [None])  # CUDA's
    patch.setattr("vllm.models.deepseek_v4.common.ops.cache_utils.has_cutedsl", lambda: False)
    init_workspace_manager(torch.device("cpu"))
    checkpoints.v4(folder, num_hidden_layers=3, compress_ratios=[0, 4, 128], index_topk=64)
    options = {
        "dtype": "bfloat16",
        "kv_cache_dtype": "fp8_ds_mla",
        "block_size": 256,
        "skip_tokenizer_init": True,
    }
    with engine(folder, "triton", **options, **OPTIONS) as llm:
        return chosen_and_probed(llm)


if __name__ == "__main__":
    root, found = Path(sys.argv[1]), {}
    for run in (v32, v4):
        with pytest.MonkeyPatch.context() as patch:
            found[run.__name__] = run(root / run.__name__, patch)
    (root / "found.json").write_text(json.dumps(found))
