"""Each of transformers' rope types, for one architecture of each family of rotary code."""

from copy import deepcopy

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

TRAINED, FACTOR = 32, 4.0  # the longest prompt is beyond the trained length
FAMILIES = {
    "LlamaForCausalLM": "transformers' own code",
    "MistralForCausalLM": "halves",
    "Qwen3ForCausalLM": "halves, after a norm",
    "HunYuanDenseV1ForCausalLM": "halves, before a norm",
    "Ministral3ForCausalLM": "scaled queries",
    "GptOssForCausalLM": "its own choice of parameters",
    "Phi3ForCausalLM": "a trained length outside the block",
    "PhiForCausalLM": "part of a head, in halves",
    "Glm4ForCausalLM": "part of a head, in pairs",
    "CohereForCausalLM": "pairs",
    "Llama4ForCausalLM": "pairs, with weights that are permuted for halves",
    "DeepseekV3ForCausalLM": "the end of a head",
    "Exaone4ForCausalLM": "layers with no rotation",
    "Gemma3ForCausalLM": "a block for each kind of layer",
    "Gemma4ForCausalLM": "pairs that stand still",
    "Qwen2VLForConditionalGeneration": "M-RoPE, in sections",
    "Qwen3VLForConditionalGeneration": "M-RoPE, interleaved",
    "ModernBertModel": "an encoder",
    "NomicBertModel": "an encoder, with a table as long as the deployment",
}
_SHAPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "llama_4_scaling_beta")


def changes(config, rope_type):
    """The fields that give a language model's config this type of rotation."""
    blocks = deepcopy(config.rope_parameters)
    own = blocks.get("full_attention", blocks)
    head = getattr(config, "qk_rope_head_dim", None) or vars(config).get("global_head_dim") or 32
    pairs = int(head * own.get("partial_rotary_factor", 1)) // 2
    scaled = {"factor": FACTOR, "original_max_position_embeddings": TRAINED}
    options = {
        "linear": {"factor": FACTOR},
        "dynamic": {"factor": FACTOR},
        "proportional": {"partial_rotary_factor": 0.5},
        "yarn": scaled,
        "llama3": scaled | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "longrope": scaled
        | {"short_factor": [1.1] * pairs, "long_factor": torch.linspace(1, 4, pairs).tolist()},
    }[rope_type]
    block = {name: own[name] for name in _SHAPE if name in own} | options | {"rope_type": rope_type}
    if "llama_4_scaling_beta" in block:
        block["original_max_position_embeddings"] = TRAINED
    fields = {
        "rope_parameters": block if own is blocks else blocks | {"full_attention": block},
        "max_position_embeddings": TRAINED if rope_type == "dynamic" else int(TRAINED * FACTOR),
    }
    return fields | {name: TRAINED for name in ["original_max_position_embeddings"] if name in vars(config)}


def variants(config):
    for rope_type in ROPE_INIT_FUNCTIONS:
        yield f"rope_{rope_type}", changes(config, rope_type)
