"""Any architecture's default config, cut down to a size that runs in a moment."""

import dataclasses
from copy import deepcopy

import transformers

from tools.sweep import exceptions

WINDOW = 16
CHUNK = 32
VOCABULARY = 256
MAX_TOKENS = 128


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# The fields that a config has are set to these. One that defaults to None or 0 is left off, unless in ALWAYS.
SIZES = {
    **_each(VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    **_each(128, "hidden_size n_embd word_embed_proj_dim embed_dim d_model out_hidden_size output_dim"),
    **_each(128, "projection_dim projection_size text_hidden_size prediction_head_size"),
    **_each(4, "num_attention_heads n_head num_heads swa_num_attention_heads encoder_attention_heads"),
    **_each(2, "num_key_value_heads swa_num_key_value_heads"),
    **_each(32, "head_dim swa_head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim"),
    **_each(16, "qk_nope_head_dim qk_rope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim"),
    **_each(2, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
    # With few heads, many index scores would tie at zero.
    "index_n_heads": 32,
    "index_topk": WINDOW,
    **_each(64, "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size encoder_ffn_dim"),
    **_each(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    **_each(32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size router_hidden_size"),
    **_each(16, "hidden_size_per_layer_input laurel_rank"),
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk"),
    **_each(1, "n_group topk_group first_k_dense_replace num_dense_layers encoder_layers"),
    **_each(WINDOW, "sliding_window sliding_window_size local_attention"),
    "attention_chunk_size": CHUNK,
    # Values unlike the usual ones, so that an engine which dropped them would show.
    "attention_multiplier": 0.3,
    "query_pre_attn_scalar": 20,
    "attn_logit_softcapping": 2.0,
}
ALWAYS = {"num_key_value_heads", "num_experts_per_tok"}
SPECIAL_TOKENS = {"pad": 0, "eos": 1, "sep": 1, "eod": 1, "bos": 2, "cls": 2}
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "num_layers", "depth")


def tiny_config(architecture, changes=None):
    """`changes` go to the language model's own config."""
    default = getattr(transformers, architecture).config_class()
    return type(default)(
        **_shrink(default, language_config(default), changes or {}), architectures=[architecture]
    )


def language_config(config):
    return getattr(config, "vlm_config", config).get_text_config()


def fields(config):
    """Unlike `getattr`, this also gives a field that varies by layer."""
    return {field.name: vars(config).get(field.name) for field in dataclasses.fields(config)}


def _shrink(default, language, changes):
    """The constructor's arguments. What it derives from them is left to it."""
    values, small = fields(default), {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = type(value)(**_inherited(value) | _shrink(value, language, changes))
        elif name in SIZES and (value or name in ALWAYS):
            small[name] = SIZES[name]
        elif name.endswith("_token_id") and value is not None and name[:3] in SPECIAL_TOKENS:
            small[name] = SPECIAL_TOKENS[name[:3]]
    if small.get("kv_lora_rank") and "num_key_value_heads" in small:  # latent attention has no groups
        small["num_key_value_heads"] = small["num_attention_heads"]
        small.pop("head_dim", None)
    if count := next((name for name in LAYER_COUNTS if values.get(name)), None):
        small[count] = _layers_needed(values) if default is language else 1
    small |= deepcopy(exceptions.FIELDS.get(default.model_type, {}))
    return small | changes if default is language else small


def _inherited(config):
    """What a parent's config chose for this part of the model, less what depends on sizes."""
    own = fields(type(config)())
    return {
        name: value
        for name, value in fields(config).items()
        if value != own[name] and isinstance(value, bool | str)
    }


def _layers_needed(values):
    """Enough to have each kind of layer."""
    kinds = values.get("layer_types") or values.get("layers_block_type") or []
    return max([2, *(kinds.index(kind) + 1 for kind in kinds)])
