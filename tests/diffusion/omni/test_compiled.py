"""`torch.compile` over vllm-omni's layer, as one graph."""

from functools import partial

import pytest
import torch

from tests.diffusion.oracle import assert_matches, expected, random_inputs, span_mask
from vllm_attn_plugin.diffusion import attention


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def test_every_kind_of_metadata_passes_through_one_graph(served):
    from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata, QueryRange

    compiled = torch.compile(served.layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    spans, ends = [[(1, 3), (5, 9)], []], torch.tensor([0, 4, 9], dtype=torch.int32)
    keep = (torch.arange(18) % 3 > 0).view(2, 9)
    documents = torch.block_diag(torch.ones(4, 4), torch.ones(5, 5)).bool() & (torch.arange(9) < 8)
    ranges = (QueryRange(0, 2, 0), QueryRange(2, 4, 4))
    for samples, rows, fields, mask in [
        (2, 9, {"full_attn_spans": spans}, span_mask(spans, 9, 9)),
        (
            2,
            4,
            {"full_attn_spans": spans, "query_ranges": ranges},
            span_mask(spans, 9, 9)[:, :, [0, 1, 4, 5]],
        ),
        (2, 9, {"attn_mask": keep}, keep[:, None, None]),
        (1, 9, {"extra": {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "valid_kv_length": 8}}, documents),
    ]:
        inputs = random_inputs(samples, rows, 9)
        with served.running():
            assert_matches(compiled(*inputs, AttentionMetadata(**fields)), expected(*inputs, mask))


def test_compiled_blocks_share_one_graph_and_each_steps_inspection(omni, monkeypatch):
    from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata

    graphs, inspections, inspect_mask = [], [], attention.inspect_mask
    monkeypatch.setattr(attention, "inspect_mask", lambda *args: inspections.append(1) or inspect_mask(*args))
    omni.start("torch", strict=True)
    compile_block = partial(torch.compile, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    blocks = [compile_block(omni.layer().forward) for _ in range(4)]
    with torch.inference_mode():
        inputs, mask = random_inputs(1, 6, 6), torch.ones(1, 1, 6, 6, dtype=torch.bool)
        for step, hidden in enumerate((slice(0), 4, 4), 1):
            mask[..., hidden] = False
            for block in blocks:
                assert_matches(block(*inputs, AttentionMetadata(attn_mask=mask)), expected(*inputs, mask))
            assert len(inspections) == step
    assert len(graphs) == 1
