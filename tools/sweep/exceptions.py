"""By model type: what the general rules for a tiny config get wrong.

Many of vLLM's classes read fields that the publisher's checkpoints have, and transformers' config lacks.
"""


def _multi_axis_rope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


_GEMMA4 = {"global_head_dim": 64, "num_hidden_layers": 6}
_GEMMA4_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_HALF_ROTATED = _multi_axis_rope(2, 3, 3, partial_rotary_factor=0.5)
_HEAD = {"head_dim": 32}
_ABSOLUTE = {"position_embedding_type": "absolute"}
_LFM2 = {"block_dim": 128, "conv_dim": 128}

FIELDS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "apertus": {"dtype": "bfloat16"},  # for its activation, which vLLM always runs so
    "clip_text_model": {"max_position_embeddings": 128},
    **{name: {"logit_scale": 1.0} for name in ("cohere", "cohere2", "cohere2_moe")},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": _multi_axis_rope(4, 6, 6)["rope_parameters"],
            "full_attention": None,
        },
        "logit_scale": 1.0,
    },
    "cosmos3_edge_text": _multi_axis_rope(4, 6, 6),
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    **{
        name: {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        for name in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa")
    },
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 4, "n_output_layers": 2, "num_hidden_layers": 8},
    "embedding_gemma2_text": _GEMMA4,
    "emu3_vqgan": {"base_channels": 32},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 32]} | _multi_axis_rope(6, 6, 4),
    "falcon": {"ffn_hidden_size": 512},
    "gemma3n_text": {
        "num_hidden_layers": 10,
        "num_kv_shared_layers": 5,
        "activation_sparsity_pattern": [0.0] * 10,
    },
    "gemma4": {"vision_config": _GEMMA4_VISION},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32}},
    "gemma4_text": _GEMMA4 | {"num_hidden_layers": 12, "num_kv_shared_layers": 6},
    "gemma4_unified_text": _GEMMA4,
    "diffusion_gemma_text": _GEMMA4 | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "glm4_moe": _HEAD,
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4v_text": _HALF_ROTATED | {"attention_bias": True},
    "glm4v_moe_text": _HEAD | _HALF_ROTATED | {"use_qk_norm": False},
    "glm_ocr_text": _HALF_ROTATED,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 8},
    "gte": {"position_embedding_type": "rope"},
    "hrm_text": {"num_layers_per_stack": 2, "num_hidden_layers": 8, "L_cycles": 1},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "hunyuan_vl_text": _HEAD | _multi_axis_rope(4, 4, 4, 4),
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 32, "route_norm": True, "qk_norm": True},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2 | {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {
        "head_dim": 192,
        "v_head_dim": 128,
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "layernorm_epsilon": 1e-5,
        "sliding_window_size": 16,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "add_swa_attention_sink_bias": True,
        "partial_rotary_factor": 0.334,
        "rope_theta": 5000000.0,
        "swa_rope_theta": 10000.0,
    },
    "minicpm_ocr": {"tie_word_embeddings": False},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "molmo2_adapter": {"vision_feature_layer": [0]},
    "nomic_bert": {
        "activation_function": "swiglu",
        **dict.fromkeys(["mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias", "rotary_emb_interleaved"], False),
        "rotary_emb_scale_base": None,
        "layer_norm_epsilon": 1e-12,
        "n_inner": 64,
        "n_embd": 128,
        "n_layer": 2,
    },
    "paddleocr_vl_text": _multi_axis_rope(4, 6, 6),
    "qwen2_vl_text": _multi_axis_rope(4, 6, 6),
    "qwen2_5_omni_text": _multi_axis_rope(4, 6, 6),
    "qwen2_5_vl_text": _multi_axis_rope(4, 6, 6),
    "qwen3_vl_moe_text": _HEAD | {"norm_topk_prob": True},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "siglip_text_model": {"max_position_embeddings": 128},
    "step3p5": {"sliding_window": 16},
    "step3p5_vision": {"output_dim": 128},
    "xlm-roberta": _ABSOLUTE,
    "zamba2": {"num_hidden_layers": 2, "layers_block_type": ["linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}

# vLLM leaves these out of its sums, which has nothing to do with attention. They are set to zero.
DROPPED_WEIGHTS = {
    "colpali": "embedding_proj_layer.bias",
    "gemma3n_text": "per_layer_projection.weight",  # its text-only class has no per-layer embeddings
}
