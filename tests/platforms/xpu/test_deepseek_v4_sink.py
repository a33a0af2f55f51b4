"""DeepSeek V4's XPU layer on vLLM's own kernels, under Triton's interpreter."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from tests.support.layers import plugin, pristine, unpatch  # noqa: F401

pytestmark = pytest.mark.only_on("xpu")

LAYER = "vllm.models.deepseek_v4.xpu.xpu_sparse"
DECODE = f"{LAYER}_decode_fp8"
CACHE = "vllm.models.deepseek_v4.common.ops.cache_utils"
KERNEL = "vllm.v1.attention.ops.xpu_mla_sparse"
TOKENS, WINDOW, BLOCK, SIZE, FP8_SIZE, SCALE = 6, 4, 16, 512, 448, 0.05
SINKS = torch.tensor([-torch.inf, 0, 2, 1e5] * 4)


@pytest.fixture
def layer_module(monkeypatch):
    """Without a GPU, vLLM builds its kernels on a placeholder for Triton. These copies have the real one."""
    import triton
    from triton.runtime import interpreter

    from vllm_attn_plugin.platforms.xpu.patches.deepseek_v4_sink import PATCH

    PATCH.install()
    layer = import_module(LAYER)
    with monkeypatch.context() as patch:
        patch.setattr("vllm.triton_utils.triton", triton)
        patch.setattr("vllm.triton_utils.tl", triton.language)
        copies = {name: pristine(name) for name in (DECODE, CACHE, KERNEL)}
    for module, copy in copies.items():
        for name in vars(copy):
            if name.lower().endswith("_kernel"):
                monkeypatch.setattr(import_module(module), name, getattr(copy, name))
    monkeypatch.setattr(f"{KERNEL}.triton", triton)
    monkeypatch.setattr(f"{CACHE}.has_cutedsl", lambda: False)

    # The interpreter would multiply bfloat16 as the integers that hold it.
    dot = interpreter.InterpreterBuilder.create_dot

    def float32_dot(builder, a, b, *others):
        return dot(builder, *(builder.cast_impl(each, triton.language.float32) for each in (a, b)), *others)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", float32_dot)
    workspace = SimpleNamespace(get_simultaneous=lambda wanted: [torch.zeros(wanted[0], dtype=wanted[1])])
    monkeypatch.setattr(layer, "current_workspace_manager", lambda: workspace)
    return layer


def cache_of(keys):
    """One block in vLLM's format: each token's fp8 and bfloat16 parts, then all their exponents."""
    parts = (keys[:, :FP8_SIZE].to(torch.float8_e4m3fn), keys[:, FP8_SIZE:].bfloat16())
    tokens = torch.cat([part.view(torch.uint8) for part in parts], 1)
    return torch.cat([tokens.flatten(), torch.full((8 * BLOCK,), 127, dtype=torch.uint8)]).view(1, BLOCK, -1)


def error(module, phase):
    """Of a layer that has only a window, against the softmax with its sinks."""
    random = torch.Generator().manual_seed(0)
    query = torch.randn(TOKENS, len(SINKS), SIZE, generator=random).bfloat16()
    keys = torch.randn(BLOCK, SIZE, generator=random).to(torch.float8_e4m3fn).float()
    cache, out, rows = cache_of(keys), torch.empty_like(query), torch.arange(TOKENS, dtype=torch.int32)
    layer = SimpleNamespace(
        attn_sink=torch.cat([SINKS, SINKS]),  # padded, as for another number of heads
        scale=SCALE,
        swa_cache_layer=SimpleNamespace(kv_cache=cache),
        topk_indices_buffer=torch.zeros(TOKENS, 16, dtype=torch.int32),
        **{"head_dim": SIZE, "nope_head_dim": FP8_SIZE, "rope_head_dim": SIZE - FP8_SIZE},
        **{"window_size": WINDOW, "compress_ratio": 1, "max_num_batched_tokens": 16, "PREFILL_CHUNK_SIZE": 1},
    )
    if phase == "decode":
        step = SimpleNamespace(
            num_decodes=TOKENS,
            num_decode_tokens=TOKENS,
            decode_swa_indices=rows[:, None] - rows[:WINDOW],
            decode_swa_lens=(rows + 1).clamp(max=WINDOW),
        )
        module.DeepseekV4XPUAttention._forward_decode(layer, query, None, step, None, True, out)
    else:
        starts = torch.tensor([0, TOKENS], dtype=torch.int32)
        step = SimpleNamespace(
            **{"num_decodes": 0, "num_decode_tokens": 0, "num_prefills": 1, "num_prefill_tokens": TOKENS},
            **dict.fromkeys(["prefill_seq_lens", "prefill_gather_lens"], starts[1:]),
            **dict.fromkeys(["query_start_loc", "query_start_loc_cpu"], starts),
            block_table=starts[:1, None],
            block_size=BLOCK,
        )
        module.DeepseekV4XPUAttention._forward_prefill(layer, query, rows, None, cache, out, None, step)

    behind = (rows[:, None] - torch.arange(BLOCK))[:, None]
    scores = (query.float() @ keys.T * SCALE).masked_fill((behind < 0) | (behind >= WINDOW), -torch.inf)
    weights = torch.cat([scores, SINKS[:, None].expand(TOKENS, -1, 1)], -1).softmax(-1)
    return (out - weights[..., :-1] @ keys).abs().max()


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_the_sink_joins_the_softmax_once(layer_module, monkeypatch, phase):
    from vllm_attn_plugin.platforms.xpu.patches.deepseek_v4_sink import PATCH

    assert error(layer_module, phase) < 0.05
    for caller in (LAYER, DECODE):
        unpatch(monkeypatch, import_module(caller), "triton_bf16_mla_sparse_interface")
    assert (error(layer_module, phase) > 1) == PATCH.is_active()
