"""Tiny random transformers of vllm-omni's own classes, in a denoising loop with classifier-free guidance."""

from contextlib import contextmanager
from functools import partial

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_omni.diffusion.attention.layer import Attention
from vllm_omni.diffusion.distributed.cfg_parallel import CFGParallelMixin

from tests.diffusion.oracle import HEAD_SIZE, expected, span_mask

DTYPE, STEPS, GUIDANCE = torch.float16, 3, 2.0
HEADS = {"num_attention_heads": 2, "attention_head_dim": HEAD_SIZE}
ROPE = {"axes_dims_rope": (16, 24, 24)}
TEXT, WIDTH = 11, 32


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DTYPE)


class Pipeline(CFGParallelMixin):
    """A subclass has `build(config)`, `latent_shape`, and `predict_noise(latents, timestep, prompt)`.

    `prompt` is 0 for the positive prompts and 1 for the negative ones.
    """

    def __init__(self, config):
        with set_default_torch_dtype(DTYPE):
            self.transformer = self.build(config)
        torch.manual_seed(0)
        for name, weight in self.transformer.named_parameters():
            if weight.dim() == 1:
                weight.data.normal_(name.endswith("weight"), 0.1)
            else:
                weight.data.normal_(std=weight[0].numel() ** -0.5)
        self.layers = [each for each in self.transformer.modules() if isinstance(each, Attention)]

    def denoise(self, steps=STEPS):
        self.scheduler = FlowMatchEulerDiscreteScheduler()
        self.scheduler.set_timesteps(steps)
        self.scheduler.set_begin_index(0)
        latents = noise(*self.latent_shape, seed=9)
        with torch.inference_mode():
            for timestep in self.scheduler.timesteps:
                shared = {"latents": latents, "timestep": timestep.expand(len(latents))}
                prompts = (shared | {"prompt": prompt} for prompt in (0, 1))
                prediction = self.predict_noise_maybe_with_cfg(True, GUIDANCE, *prompts, cfg_normalize=False)
                latents = self.scheduler_step(prediction, timestep, latents)
        return latents

    @contextmanager
    def on_reference(self, wrong=False):
        """Each layer becomes float64 dense attention. `wrong` drops a mask, or else adds a causal one."""

        def reference(layer, query, key, value, attn_metadata=None):
            mask = None
            if getattr(attn_metadata, "full_attn_spans", None):
                mask = span_mask(attn_metadata.full_attn_spans, query.shape[1], key.shape[1])
            elif getattr(attn_metadata, "attn_mask", None) is not None:
                mask = attn_metadata.attn_mask.bool()[:, None, None]
            if wrong:
                mask = span_mask([[]], query.shape[1], key.shape[1]) if mask is None else None
            return expected(query, key, value, mask, layer.softmax_scale).to(value.dtype)

        for layer in self.layers:
            layer.forward = partial(reference, layer)
        yield
        for layer in self.layers:
            del layer.forward


class Wan(Pipeline):
    """Self and cross attention, with no mask."""

    latent_shape = (2, 4, 2, 6, 8)

    def build(self, config):
        from vllm_omni.diffusion.models.wan2_2.wan2_2_transformer import WanTransformer3DModel

        sizes = {"in_channels": 4, "out_channels": 4, "text_dim": WIDTH, "freq_dim": 32, "ffn_dim": 64}
        return WanTransformer3DModel(num_layers=2, rope_max_seq_len=16, **HEADS, **sizes)

    def predict_noise(self, latents, timestep, prompt):
        return self.transformer(latents, timestep, noise(2, TEXT, WIDTH, seed=prompt)).sample


class Flux(Pipeline):
    """Text and image in one sequence, with no mask."""

    latent_shape = (2, 24, 16)

    def build(self, config):
        from vllm_omni.diffusion.models.flux.flux_transformer import FluxTransformer2DModel

        sizes = {"in_channels": 16, "joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
        layers = {"num_layers": 1, "num_single_layers": 1}
        return FluxTransformer2DModel(guidance_embeds=False, **layers, **HEADS, **ROPE, **sizes)

    def predict_noise(self, latents, timestep, prompt):
        text, pooled = noise(2, TEXT, WIDTH, seed=prompt), noise(2, WIDTH, seed=prompt)
        places = torch.cartesian_prod(torch.arange(1), torch.arange(4), torch.arange(6))
        return self.transformer(latents, text, pooled, timestep / 1000, places, torch.zeros(TEXT, 3)).sample


class QwenImage(Pipeline):
    """Unequal prompts: each layer joins their padding mask to the image's anew."""

    latent_shape = (2, 24, 16)

    def build(self, config):
        from vllm_omni.diffusion.models.qwen_image.qwen_image_transformer import QwenImageTransformer2DModel

        sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": WIDTH}
        return QwenImageTransformer2DModel(config, num_layers=3, **HEADS, **ROPE, **sizes)

    def predict_noise(self, latents, timestep, prompt):
        keep = torch.arange(TEXT) < torch.tensor([[[TEXT], [3]], [[2], [TEXT]]])[prompt]
        text, shapes = noise(2, TEXT, WIDTH, seed=prompt), [[(1, 4, 6)]] * 2
        return self.transformer(latents, text, keep, timestep / 1000, shapes, [TEXT, TEXT]).sample


class HiDream(Pipeline):
    """Causal text and an image span, in layers that say `causal=False`."""

    latent_shape = (2, 30, 3 * 32 * 32)
    with_additive_mask = False

    def build(self, config):
        from transformers import Qwen3VLConfig
        from vllm_omni.diffusion.models.hidream_o1_image import HiDreamO1ImageTransformer

        text = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": HEAD_SIZE}
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
        return HiDreamO1ImageTransformer(Qwen3VLConfig(text_config=text | heads | {"rope_parameters": rope}))

    def predict_noise(self, latents, timestep, prompt):
        from vllm_omni.diffusion.models.hidream_o1_image import pipeline_hidream_o1_image as pipeline

        assert self.transformer.supports_piecewise_attention
        positions = torch.arange(TEXT + latents.shape[1]).expand(2, -1)
        token_types = (positions >= torch.tensor([[TEXT - 1], [TEXT - 4]])).long()
        spans = pipeline.build_hidream_o1_full_attn_spans(token_types)
        mask = None
        if self.with_additive_mask:
            mask = pipeline.build_hidream_o1_attention_mask(token_types, dtype=DTYPE)
        tokens = torch.randint(64, (2, TEXT), generator=torch.Generator().manual_seed(prompt))
        with torch.autocast("cpu", DTYPE):  # as its pipeline does
            return self.transformer(tokens, positions, latents, timestep / 1000, mask, spans).x_pred[:, TEXT:]


class MaskedHiDream(HiDream):
    with_additive_mask = True
