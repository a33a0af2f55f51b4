"""HunyuanImage-3 passes a boolean 4D mask and spans together, and keeps only the mask right."""

import pytest
import torch

from tests.diffusion.oracle import HEAD_SIZE, SCALE, assert_matches, expected, random_inputs, span_mask

PREFIX, IMAGE = 9, 16


def test_the_row_that_sequence_parallelism_pads_with_is_zero_and_the_rest_fused(served):
    length, spans = PREFIX + IMAGE, [[(PREFIX, PREFIX + IMAGE)]]
    mask = torch.nn.functional.pad(span_mask(spans, length, length), (0, 1, 0, 1))
    inputs = random_inputs(1, length + 1, length + 1)
    result = served.attend(inputs, attn_mask=mask, full_attn_spans=spans)
    assert_matches(result, expected(*inputs, mask))
    assert not result[:, -1].any()


@pytest.mark.parametrize("auto", [False, True], ids=["named", "auto"])
def test_unequal_prefixes_follow_the_shifted_mask_in_the_second_step(omni, engine_kernel, tmp_path, auto):
    from vllm_omni.diffusion.models.hunyuan_image3.hunyuan_image3_transformer import ImageKVCacheManager

    from tests.diffusion.omni.harness import on_ranks

    omni.start(engine_kernel, strict=True, auto=auto, platform=omni.vendor_of(engine_kernel), mindie=True)
    length, prefixes = PREFIX + IMAGE, torch.tensor([[PREFIX], [4]])
    spans = [[(prefix, prefix + IMAGE)] for (prefix,) in prefixes.tolist()]
    first, second = random_inputs(2, length, length), random_inputs(2, IMAGE, IMAGE)
    # The cache pads the shorter prefix, so its image no longer lies at its span.
    shifted = ((torch.arange(length) < prefixes) | (torch.arange(length) >= PREFIX))[:, None, None]
    cached = [torch.cat([old[:, :PREFIX], new], 1) for old, new in zip(first[1:], second[1:], strict=True)]

    def work(rank):
        with omni.configured():
            manager = ImageKVCacheManager(2, 1, HEAD_SIZE, SCALE)
        for inputs, keys, mask in [
            (first, first[1:], span_mask(spans, length, length)),
            (second, cached, shifted.expand(-1, -1, IMAGE, -1)),
        ]:
            rows = inputs[0].shape[1]
            step = {"first_step": inputs is first, "query_lens": [rows] * 2, "seq_lens": [length] * 2}
            with omni.running(fused=not auto):
                flat = (tensor.flatten(0, 1) for tensor in inputs)
                result = manager(
                    *flat, mask, full_attn_spans=spans, gen_timestep_scatter_index=prefixes, **step
                )
            assert_matches(result.view_as(inputs[0]), expected(inputs[0], *keys, mask))

    on_ranks(work, tmp_path)
