"""Tiny checkpoints of V4 and V4.1, under the names that vLLM loads."""

import json
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from tests.support.latent_models import randomised

IMAGE_TOKEN = 129264  # vLLM fixes it
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
SHAPE = {
    **{"hidden_size": 64, "num_attention_heads": 4, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16},
    **{"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
    **{"index_n_heads": 32, "topk_method": "noaux_tc", "max_position_embeddings": 2048},
}
V41 = SHAPE | {
    **{"vocab_size": 129280, "num_hidden_layers": 6, "num_key_value_heads": 1, "tie_word_embeddings": False},
    **{"head_dim": 512, "qk_rope_head_dim": 64, "sliding_window": 128, "compress_ratios": [0, 2, 2, 1, 1, 1]},
    **{
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3, 5],
        "index_head_dim": 128,
        "index_topk": 16,
    },
    **{"candidate_source_layer_id": 3, "candidate_topk_blocks": 4, "candidate_block_size": 8},
    **{
        "n_shared_experts": 1,
        "scoring_func": "sqrtsoftplus",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
    },
    **{"hidden_act": "silu", "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "rms_norm_eps": 1e-6},
    **{"rope_theta": 1e4, "compress_rope_theta": 1.6e5, "rope_scaling": YARN},
}
TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
TOWER |= {"patch_size": 2, "downsample_ratio": 1, "max_image_tokens": 160, "min_pixels": 16}
V41_FILE = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41"}
V41_FILE |= {"text_config": V41, "vision_config": TOWER}


def v4(folder, **fields):
    """Layers with no groups, and with groups of 4 and of 128. Each call gives the same weights."""
    own = {"vocab_size": 256, "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1}
    own |= {"index_topk": 8, "num_nextn_predict_layers": 0, "rope_parameters": dict(YARN)}
    config = transformers.DeepseekV4Config(**SHAPE | own | fields, attn_implementation="eager")
    torch.manual_seed(0)
    model = randomised(transformers.DeepseekV4ForCausalLM(config))
    for name, buffer in model.named_buffers():
        if "tid2eid" in name:
            buffer.copy_(torch.rand(256, 4).argsort(1)[:, :2])
        elif "correction_bias" in name:
            buffer.normal_(0, 0.2)
    if folder:
        model.save_pretrained(folder)
        weights = {
            _as_published(name): each.clone()
            for name, each in load_file(folder / "model.safetensors").items()
        }
        save_file(weights, folder / "model.safetensors")
    return model


def _as_published(name):
    renamed = name.removeprefix("model.").replace("hc_head.hc_", "hc_head_").replace("embed_tokens", "embed")
    return renamed.replace(".attn.norm.", ".attn.kv_norm.")


def v41(folder):
    """Returns its configuration and its weights."""
    torch.manual_seed(0)
    config = SimpleNamespace(**V41)
    matrices = {
        "head": (config.vocab_size, 64),
        "vision.blocks.0.mlp.w1": (64, 32),
        "vision.blocks.0.mlp.w2": (32, 32),
    }
    biased = {"vision.patch_embed.proj": (32, 12), "aligner.w1": (64, 32), "aligner.w2": (64, 64)}
    biased |= {"vision.blocks.0.attn.wqkv": (96, 32), "vision.blocks.0.attn.wo": (32, 32)}
    norms = {"norm": 64, "vision.norm": 32, "vision.blocks.0.norm1": 32, "vision.blocks.0.norm2": 32}
    weights = {"embed.weight": torch.randn(config.vocab_size, 64)}
    weights |= {f"image_{name}": torch.randn(64) for name in ("start", "end", "newline")}
    for index in range(config.num_hidden_layers):
        for whole, part in zip((matrices, norms, weights), _layer(config, index), strict=True):
            whole |= {f"layers.{index}.{name}": each for name, each in part.items()}
    weights |= {
        f"{name}.weight": torch.randn(shape) * shape[1] ** -0.5 for name, shape in (matrices | biased).items()
    }
    weights |= {f"{name}.bias": torch.zeros(shape[0]) for name, shape in biased.items()}
    weights |= {f"{name}.weight": 1 + 0.2 * torch.randn(size) for name, size in norms.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(V41_FILE))
    words = {f"w{each}": each for each in range(config.vocab_size) if each != IMAGE_TOKEN}
    core = Tokenizer(models.WordLevel(words | {"<\uff5cdeepseek_image\uff5c>": IMAGE_TOKEN}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w1").save_pretrained(folder)
    return config, weights


def _layer(config, index):
    """The shapes of its matrices, the sizes of its norms, and its other weights."""
    matrices = {
        "attn.wq_a": (32, 64),
        "attn.wq_b": (2048, 32),
        "attn.wkv": (512, 64),
        "attn.wo_a": (32, 1024),
    }
    norms = {"attn_norm": 64, "ffn_norm": 64, "attn.q_norm": 32, "attn.kv_norm": 512}
    # The output is large, so that attention matters.
    others = {"attn.wo_b.weight": torch.randn(64, 32) * 0.7, "attn.attn_sink": 2 + torch.randn(4)}
    others |= {"ffn.gate.weight": torch.randn(4, 64) / 8}
    others |= {f"ffn.gate.{name}": torch.randn(4) / 5 for name in ("bias", "bias_vl")}
    for part in ("attn", "ffn"):
        others |= {f"hc_{part}_fn": torch.randn(24, 256) / 16, f"hc_{part}_base": torch.randn(24) / 2}
        others |= {f"hc_{part}_scale": torch.rand(3)}
    for expert in ("shared_experts", *(f"experts.{each}" for each in range(4))):
        matrices |= {f"ffn.{expert}.w1": (32, 64), f"ffn.{expert}.w3": (32, 64), f"ffn.{expert}.w2": (64, 32)}
    if index in config.kv_source_layer_ids:
        matrices |= {"attn.compressor.wkv": (512, 64), "attn.indexer.wk": (128, 512)}
        matrices |= {"attn.compressor.wgate": (512, 64)} if config.compress_ratios[index] > 1 else {}
        norms |= {"attn.compressor.norm": 512, "attn.indexer.k_norm": 128}
    if index in config.index_source_layer_ids:
        matrices |= {"attn.indexer.wq_b": (32 * 128, 32), "attn.indexer.weights_proj": (32, 64)}
    return matrices, norms, others
