"""The `config.json` of real architectures, cut down to the fields that decide their attention."""

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
INTERLEAVED = SHAPE | {"head_dim": 64, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}


def checkpoint(architecture, model_type, fields=SHAPE, **more):
    return {"architectures": [architecture], "model_type": model_type} | fields | more


MISTRAL = checkpoint("MistralForCausalLM", "mistral", sliding_window=4)
QWEN2 = checkpoint("Qwen2ForCausalLM", "qwen2", sliding_window=4096, use_sliding_window=False)
GPT_OSS = checkpoint("GptOssForCausalLM", "gpt_oss", head_dim=64, sliding_window=128)
MODERNBERT = checkpoint(
    "ModernBertModel", "modernbert", local_attention=128, global_attn_every_n_layers=3, pad_token_id=0
)
EMBEDDING_GEMMA = checkpoint(
    "Gemma3TextModel", "gemma3_text", INTERLEAVED, sliding_window=512, use_bidirectional_attention=True
)
QWEN3_5 = checkpoint(
    "Qwen3_5ForCausalLM",
    "qwen3_5_text",
    head_dim=64,
    layer_types=["linear_attention"] * 3 + ["full_attention"],
)
COLQWEN3_5 = checkpoint(
    "ColQwen3_5",
    "qwen3_5",
    {"text_config": {name: QWEN3_5[name] for name in (*SHAPE, "head_dim", "layer_types")}},
    retrieval_attention_contract="bidirectional",
)
WHISPER = checkpoint(
    "WhisperForConditionalGeneration",
    "whisper",
    {"d_model": 128, "encoder_layers": 32, "decoder_layers": 4, "max_target_positions": 512},
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    is_encoder_decoder=True,
)
GEMMA3 = checkpoint(
    "Gemma3ForConditionalGeneration",
    "gemma3",
    {"text_config": INTERLEAVED | {"sliding_window": 4}, "mm_tokens_per_image": 4},
)
_GEMMA4_TEXT = INTERLEAVED | {
    "sliding_window": 4,
    "global_head_dim": 128,
    "use_bidirectional_attention": "vision",
}
GEMMA4 = checkpoint(
    "Gemma4ForConditionalGeneration", "gemma4", {"text_config": _GEMMA4_TEXT, "vision_config": {}}
)
DIFFUSION_GEMMA = checkpoint(
    "DiffusionGemmaForBlockDiffusion",
    "diffusion_gemma",
    {"text_config": _GEMMA4_TEXT | {"sliding_window": 2}, "vision_config": {}, "canvas_length": 4},
)
UNLIMITED_OCR = checkpoint(
    "UnlimitedOCRForCausalLM",
    "unlimited-ocr",
    {"language_config": SHAPE | {"use_mla": False, "kv_lora_rank": None}, "rswa_window": 3},
)
UNLIMITED_OCR_2 = UNLIMITED_OCR | {
    "rswa_window": None,
    "sparse_attention_config": {
        "training_stage": "dash",
        "dash_stage0": "head_cls",
        "sparse_main_rope_mode": "page2d",
        "sparse_rope_mode": "page2d",
        "sparse_rope_page_span": 0,
        "use_sparse_attention": True,
        "image_bucket_constraint": True,
        "dash_image_only": True,
        "sparse_attention_freq": [1] * 4,
        "sparse_index_dim": 64,
        "dash_sigma": 1,
        "dash_topk_blocks": 1,
        "sparse_local_block": 2,
        "sparse_block_size": 64,
    },
}
