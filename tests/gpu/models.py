"""The tiny models at a length that splits keys, those that only a GPU runs, and their wrong twins."""

import copy
import json

import torch
import transformers
from transformers.masking_utils import AttentionMaskInterface, eager_mask
from transformers.models.mistral.modeling_mistral import eager_attention_forward

from tests.support import tiny_models

LONGEST, CANVAS = 4096, 32


def lengthen():
    """For the rest of this process."""
    tiny_models.SHAPE.update(max_position_embeddings=LONGEST)
    for shape in (tiny_models.DECODER_SHAPE, tiny_models.GEMMA4_TEXT):
        shape.update(max_position_embeddings=LONGEST, num_attention_heads=8, num_key_value_heads=2)


def changed(model, folder, **fields):
    """The same weights under another configuration."""
    config = type(model.config).from_pretrained(folder, **fields)
    return type(model).from_pretrained(folder, config=config, attn_implementation="eager", use_kernels=False)


def with_fp8_cache(mistral, key_scale, value_scale):
    """A copy that rounds its keys and values as such a cache does."""

    def attend(module, query, key, value, *args, **kwargs):
        key, value = (
            (tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for tensor, scale in ((key, key_scale), (value, value_scale))
        )
        return eager_attention_forward(module, query, key, value, *args, **kwargs)

    name, model = f"fp8_{id(attend)}", copy.deepcopy(mistral)
    transformers.AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, eager_mask)
    model.config._attn_implementation = name
    return model


def gpt_oss(folder):
    """Sinks. Every token takes all the experts, so that rounding cannot change its choice."""
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": LONGEST // 2}
    rope |= {"rope_theta": 150000.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    experts = {"initializer_range": 0.1, "num_local_experts": 4, "num_experts_per_tok": 4}
    shape = tiny_models.DECODER_SHAPE | experts
    config = transformers.GptOssConfig(**shape, sliding_window=24, rope_parameters=rope)
    config._experts_implementation = "eager"
    model = tiny_models.save(transformers.GptOssForCausalLM, config, folder)
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.sinks, mean=2, std=2)
    model.save_pretrained(folder)
    return model


def diffusion_gemma(folder):
    tiny_models.gemma4(folder)  # for its processor
    (folder / "model.safetensors").unlink()
    gemma = json.loads((folder / "config.json").read_text())
    text = tiny_models.DECODER_SHAPE | {
        "hidden_size": 132,  # at a multiple of 8, vLLM's float32 router needs CUTLASS on Hopper
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 48,
        "global_head_dim": 128,
        "num_global_key_value_heads": 2,
        "num_experts": 4,
        "top_k_experts": 4,
        "moe_intermediate_size": 64,
    }
    config = transformers.DiffusionGemmaConfig(
        text_config=text,
        canvas_length=CANVAS,
        initializer_range=0.2,
        **{name: gemma[name] for name in ("vision_config", "boi_token_id", "eoi_token_id", "image_token_id")},
    )
    config._attn_implementation = config._experts_implementation = "eager"
    torch.manual_seed(0)
    model = transformers.DiffusionGemmaForBlockDiffusion(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):  # as initialised, each query attends to a single key
            torch.nn.init.constant_(weight, 0.2)
    model.save_pretrained(folder)
    sampling = {
        "max_denoising_steps": 4,
        "t_min": 0.4,
        "t_max": 0.8,
        "sampler_config": {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.1},
        "confidence_threshold": 0.005,
        "stability_threshold": 1,
        "eos_token_id": 1,
    }
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    return model
