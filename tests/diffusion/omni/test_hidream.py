"""A tiny HiDream-O1 with random weights. Its layers say `causal=False`, and rely on spans or a mask."""

import torch

from tests.diffusion.oracle import HEAD_SIZE, SCALE, expected

TEXT, IMAGE, PATCH = 11, 30, 3 * 32 * 32


def tiny_hidream():
    from transformers import Qwen3VLConfig
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm_omni.diffusion.models.hidream_o1_image import HiDreamO1ImageTransformer

    text = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": HEAD_SIZE}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}}
    with set_default_torch_dtype(torch.float16):
        model = HiDreamO1ImageTransformer(Qwen3VLConfig(text_config=text | heads | rope))
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.data.normal_(std=weight.shape[1] ** -0.5)
        else:
            weight.data.normal_(1, 0.1)
    return model


def on_reference(model, run, mask):
    """`run()`, with each attention layer's result replaced by the dense reference's under `mask`."""

    def reference(layer, inputs, result):
        query, key, value = inputs[:3]
        return expected(query.double() * layer.softmax_scale / SCALE, key, value, mask).to(result.dtype)

    hooks = [
        each.self_attn.attn.register_forward_hook(reference) for each in model.model.language_model.layers
    ]
    result = run()
    for hook in hooks:
        hook.remove()
    return result.double()


def test_hidream_o1_matches_the_reference_with_spans_and_with_its_additive_mask(served, tmp_path):
    from vllm_omni.diffusion.models.hidream_o1_image import pipeline_hidream_o1_image as pipeline

    from tests.diffusion.omni.harness import on_ranks
    from tests.support.capabilities import prove

    def work(rank):
        with served.configured():
            model = tiny_hidream()
        assert model.supports_piecewise_attention
        assert not any(each.self_attn.attn.causal for each in model.model.language_model.layers)

        positions = torch.arange(TEXT + IMAGE).expand(2, -1)
        token_types = (positions >= torch.tensor([[TEXT - 1], [TEXT - 4]])).long()
        spans = pipeline.build_hidream_o1_full_attn_spans(token_types)
        mask = pipeline.build_hidream_o1_attention_mask(token_types, dtype=torch.float16)
        inputs = torch.randint(64, (2, TEXT)), positions, torch.randn(2, IMAGE, PATCH), torch.rand(2)

        def run(attention_mask=None):
            with served.running(), torch.autocast("cpu", torch.float16):  # as its pipeline does
                return model(*inputs, attention_mask, spans).x_pred

        wanted, unmasked = on_reference(model, run, mask), on_reference(model, run, None)
        for attention_mask in (None, mask):
            prove(run(attention_mask), wanted, unmasked)

    on_ranks(work, tmp_path)
