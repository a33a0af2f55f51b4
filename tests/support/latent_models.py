"""Tiny models with latent attention, whose answers change with each rule that a test could get wrong."""

from copy import deepcopy
from functools import partial

import torch
import transformers

from tests.support.tiny_models import tokenizer

PLAIN = {"rope_type": "default", "rope_theta": 1e4}
YARN = PLAIN | {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
SHAPE = {
    **{"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 512},
    **{
        "q_lora_rank": 48,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
    **{"moe_intermediate_size": 32, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "rope_parameters": YARN},
    # Checkpoints state these two, and transformers does not.
    **{"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
INDEX = {"index_topk": 24, "index_n_heads": 32, "index_head_dim": 128}


@torch.no_grad()
def randomised(model):
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(0, 1 if "embed" in name else weight.shape[-1] ** -0.5)
        else:
            weight.normal_(float("norm" in name and "bias" not in name), 1 if "sink" in name else 0.2)
    return model.eval()


def build(family, folder, **fields):
    """Save the model in `folder`, unless that is None. Each call gives the same weights."""
    model_class = getattr(transformers, f"{family}ForCausalLM")
    config = model_class.config_class(**deepcopy(SHAPE | fields), attn_implementation="eager")
    torch.manual_seed(0)
    model = randomised(model_class(config))
    if folder:
        model.save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    return model


v2 = partial(build, "DeepseekV2", q_lora_rank=None, topk_method="greedy", scoring_func="softmax")
v3 = partial(build, "DeepseekV3")
glm_flash = partial(build, "Glm4MoeLite", rope_parameters=PLAIN)
v32 = partial(build, "DeepseekV32", **INDEX)
glm5 = partial(build, "GlmMoeDsa", **INDEX, rope_parameters=PLAIN, indexer_rope_interleave=True)
glm5_shared = partial(glm5, index_topk_pattern="FSF")
