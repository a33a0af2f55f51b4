"""Sequence parallelism, in two real ranks."""

import pytest
import torch

from tests.diffusion.oracle import (
    HEAD_SIZE,
    SCALE,
    additive,
    assert_matches,
    expected,
    random_inputs,
    span_mask,
)

TEXT, IMAGE = 5, 24
LENGTH = TEXT + IMAGE


@pytest.fixture
def in_two_ranks(served, tmp_path):
    """Calls `work(layer, rank)` in each rank."""
    from vllm_omni.diffusion.attention.layer import Attention

    from tests.diffusion.omni.harness import on_ranks

    def run(work, **degrees):
        def worker(rank):
            with served.configured(parallel=degrees):
                work(Attention(4, HEAD_SIZE, False, SCALE, 2), rank)

        on_ranks(worker, tmp_path, 2, **degrees)

    return run


def metadata(**fields):
    from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata

    return AttentionMetadata(**fields)


@pytest.mark.parametrize("degree", ["ulysses_degree", "allgather_degree"])
def test_shards_joint_tensors_spans_and_masks_give_the_unsharded_result(served, in_two_ranks, degree):
    inputs, spans = random_inputs(2, LENGTH, LENGTH, heads=4, kv_heads=2), [[(2, 9), (14, 27)], [(5, 29)]]
    visible = span_mask(spans, LENGTH, LENGTH)
    keep = torch.rand(2, LENGTH, generator=torch.Generator().manual_seed(0)) < 0.6

    def work(layer, rank):
        for strategy in ("front", "rear"):
            rows = torch.arange(LENGTH)
            text, image = (
                rows.split([TEXT, IMAGE]) if strategy == "front" else rows.split([IMAGE, TEXT])[::-1]
            )
            shard = image.chunk(2)[rank]
            own_rows = torch.cat([text, shard]).sort().values
            for fields, mask in [
                ({}, None),
                ({"full_attn_spans": spans}, visible),
                ({"full_attn_spans": spans, "attn_mask": visible}, visible),
                ({"joint_attn_mask": keep[:, text], "attn_mask": keep[:, image]}, keep[:, None, None]),
                ({"joint_attn_mask": keep[:, text]}, keep.index_fill(1, image, True)[:, None, None]),
            ]:
                names = ("joint_query", "joint_key", "joint_value")
                joint = {name: tensor[:, text] for name, tensor in zip(names, inputs, strict=True)}
                with served.running():
                    given = metadata(joint_strategy=strategy, **joint, **fields)
                    result = layer(*(tensor[:, shard] for tensor in inputs), given)
                assert_matches(result, expected(*inputs, mask)[:, own_rows])

        shards = [tensor[:, :4] for tensor in inputs]
        name = {"ulysses_degree": "attn_mask", "allgather_degree": "joint_attn_mask"}[degree]
        as_floats, as_bools = (
            layer(*shards, metadata(**{name: m})) for m in (keep[:, :8].float(), keep[:, :8])
        )
        assert torch.equal(as_floats, as_bools)
        if served.kernel != "ascend":  # there, a look at the values would be the step's only wait
            with pytest.raises(ValueError, match="casts 2D masks to bool"):
                layer(*shards, metadata(**{name: additive(keep[:, :8])}))

    in_two_ranks(work, **{degree: 2})


@pytest.mark.parametrize("ends", [[0, 10, 24], [0, 12, 24], [0, 5, 9, 21], [0, 4, 12]], ids=str)
def test_packed_documents_under_allgather(served, in_two_ranks, ends):
    inputs, lengths = (
        random_inputs(1, IMAGE, IMAGE, heads=4, kv_heads=2),
        torch.tensor(ends, dtype=torch.int32),
    )
    mask = torch.block_diag(
        *(torch.ones(each, each) for each in [*lengths.diff().tolist(), IMAGE - ends[-1]])
    )
    extra = {"cu_seqlens_q": lengths, "cu_seqlens_k": lengths, "max_seqlen_q": IMAGE, "max_seqlen_k": IMAGE}

    def work(layer, rank):
        rows = torch.arange(IMAGE).chunk(2)[rank]
        result = layer(*(tensor[:, rows] for tensor in inputs), metadata(extra=dict(extra)))
        real = rows < ends[-1]
        assert_matches(result[:, real], expected(*inputs, mask.bool())[:, rows[real]])

    in_two_ranks(work, allgather_degree=2)


def test_ring_attention_is_refused_spans_and_masks(in_two_ranks):
    inputs, keep = random_inputs(1, 4, 4, heads=4, kv_heads=2), torch.tensor([[True, False]])

    def work(layer, rank):
        # The ring's own kernels need an accelerator.
        layer.ring_runner.run_attention = lambda *arguments, **options: "the ring ran"
        for name, value in {
            "full_attn_spans": [[(1, 3)]],
            "attn_mask": keep,
            "joint_attn_mask": keep,
        }.items():
            with pytest.raises(ValueError, match=f"Ring attention bypasses .* model's {name}"):
                layer(*inputs, metadata(**{name: value}))
        assert layer(*inputs, metadata(joint_attn_mask=keep | True)) == "the ring ran"
        # vllm-omni alone lets spans through.
        stock = type(layer)._forward_impl.__wrapped__
        assert stock(layer, *inputs, metadata(full_attn_spans=[[(1, 3)]])) == "the ring ran"

    in_two_ranks(work, ring_degree=2)


def test_joint_tensors_that_nothing_would_join_are_refused(served):
    query, key, value = inputs = random_inputs(1, 4, 4)
    with pytest.raises(NotImplementedError, match=r"joint_query.*Concatenate them in the model"):
        served.attend(inputs, joint_query=query, joint_key=key, joint_value=value)
