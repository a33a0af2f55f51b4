"""Small models with random weights, large enough that a wrong mask changes their answers."""

from copy import deepcopy
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
DECODER_SHAPE = SHAPE | {"num_key_value_heads": 1, "head_dim": 64}
IMAGE_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}


def tokenizer(**special_tokens):
    """Words `w0`, `w1` and so on, after the special tokens and the newlines that Gemma looks up."""
    words = ["<pad>", "<eos>", "<bos>", "<unk>", *special_tokens.values(), *("\n" * n for n in (1, 2, 3, 4))]
    words += [f"w{n}" for n in range(SHAPE["vocab_size"] - len(words))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    core.add_tokens(["\n" * n for n in (1, 2, 3, 4)])
    named = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=special_tokens, **named
    )


def save(model_class, config, folder):
    """Build a model, save it with a tokenizer, and return it as the reference."""
    torch.manual_seed(0)
    config._attn_implementation = "eager"  # SDPA would drop a soft cap
    model = model_class(config).eval()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def tiny(architecture, shape=DECODER_SHAPE, **fields):
    """A function that saves this model in a folder."""
    model_class = getattr(transformers, architecture)
    return partial(save, model_class, model_class.config_class(**deepcopy(shape | fields)))


LLAMA4 = partial(tiny, "Llama4ForCausalLM", num_local_experts=2, no_rope_layers=[1, 0], pad_token_id=0)
# The Transformers backend cannot load its experts.
DENSE_LLAMA4 = partial(LLAMA4, attn_scale=0.5, moe_layers=[], intermediate_size_mlp=128)


def mistral(folder, window=24):
    config = transformers.MistralConfig(**DECODER_SHAPE, sliding_window=window)
    return save(transformers.MistralForCausalLM, config, folder)


def qwen3(folder, **fields):
    return save(transformers.Qwen3ForCausalLM, transformers.Qwen3Config(**DECODER_SHAPE | fields), folder)


def gemma2(folder, layer_types=("sliding_attention", "full_attention")):
    shape = DECODER_SHAPE | {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types)}
    config = transformers.Gemma2Config(
        **shape, sliding_window=24, attn_logit_softcapping=2.0, query_pre_attn_scalar=64
    )
    return save(transformers.Gemma2ForCausalLM, config, folder)


def gpt_oss(folder, window=24):
    """Sinks, a sliding layer and a full one, and four experts with biases."""
    config = transformers.GptOssConfig(
        **DECODER_SHAPE, sliding_window=window, num_local_experts=4, num_experts_per_tok=2
    )
    model = save(transformers.GptOssForCausalLM, config, folder)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "bias")):
            torch.nn.init.normal_(parameter, std=2.0 if name.endswith("sinks") else 0.2)
    model.save_pretrained(folder)
    return model


def bloom(folder):
    config = transformers.BloomConfig(
        vocab_size=256, hidden_size=128, n_layer=2, n_head=2, initializer_range=0.2
    )
    return save(transformers.BloomForCausalLM, config, folder)


def modernbert(folder):
    ids = {"pad_token_id": 0, "eos_token_id": 1, "sep_token_id": 1, "bos_token_id": 2, "cls_token_id": 2}
    config = transformers.ModernBertConfig(**SHAPE, **ids, local_attention=16, global_attn_every_n_layers=2)
    return save(transformers.ModernBertModel, config, folder)


def qwen3_5(folder):
    """Gated DeltaNet layers around one attention layer. The last of them reads what that layer wrote."""
    layer_types = ["linear_attention", "full_attention", "linear_attention"]
    config = transformers.Qwen3_5TextConfig(
        **DECODER_SHAPE | {"num_hidden_layers": 3},
        layer_types=layer_types,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    )
    model = save(transformers.Qwen3_5ForCausalLM, config, folder)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.constant_(parameter, -4)  # as initialised, the state forgets within a token or two
    model.save_pretrained(folder)
    return model


def gemma3(folder, window=24, image_side=4):
    """An image takes `image_side ** 2` tokens. Returns the model and its processor."""
    words = tokenizer(**IMAGE_TOKENS)
    layer_types = ["sliding_attention", "full_attention"]
    config = transformers.Gemma3Config(
        text_config=DECODER_SHAPE
        | {"sliding_window": window, "layer_types": layer_types, "query_pre_attn_scalar": 64},
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 32 // image_side,
            "vision_use_head": False,
        },
        mm_tokens_per_image=image_side**2,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
        initializer_range=0.2,
    )
    model = save(transformers.Gemma3ForConditionalGeneration, config, folder)
    projection = model.model.multi_modal_projector.mm_input_projection_weight  # starts at zero
    torch.nn.init.normal_(projection, std=0.2)
    model.save_pretrained(folder)
    _rename_vision_weights(folder)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, words, image_seq_length=image_side**2)
    processor.save_pretrained(folder)
    return model, processor


def paligemma(folder):
    """An image takes 16 tokens. Returns the model and its processor."""
    words = tokenizer(image_token="<image>")
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.PaliGemmaConfig(
        text_config=dict(DECODER_SHAPE),
        vision_config=vision | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        image_token_index=words.image_token_id,
        projection_dim=SHAPE["hidden_size"],
        hidden_size=SHAPE["hidden_size"],
        vocab_size=SHAPE["vocab_size"],
    )
    model = save(transformers.PaliGemmaForConditionalGeneration, config, folder)
    _rename_vision_weights(folder)
    images = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    images.image_seq_length = 16
    processor = transformers.PaliGemmaProcessor(images, words)
    processor.save_pretrained(folder)
    return model, processor


def _rename_vision_weights(folder):
    """Releases of transformers save these with a level more, or fewer, than vLLM expects."""
    path = folder / "model.safetensors"
    weights = {
        name.removeprefix("model.")
        .replace(".vision_model.", ".")
        .replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(weights, path, metadata={"format": "pt"})


GEMMA4_TEXT = DECODER_SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "sliding_window": 16,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_GEMMA4_PATCHES = {"patch_size": 4, "pooling_kernel_size": 2}


def _gemma4_tokenizer():
    audio_tokens = {name: f"<{name}>" for name in ("audio_token", "boa_token", "eoa_token")}
    return tokenizer(**IMAGE_TOKENS, **audio_tokens, video_token="<|video|>")


def _gemma4_token_ids(words):
    return {f"{name}_id": getattr(words, f"{name}_id") for name in (*IMAGE_TOKENS, "video_token")}


def gemma4(folder):
    """A square image takes 64 tokens, four times the window. Returns the model and its processor."""
    words, patches = _gemma4_tokenizer(), _GEMMA4_PATCHES
    config = transformers.Gemma4Config(
        text_config=dict(GEMMA4_TEXT),
        vision_config=patches
        | {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 512,
            "default_output_length": 70,
        },
        **_gemma4_token_ids(words),
        initializer_range=0.2,
    )
    model = save(transformers.Gemma4ForConditionalGeneration, config, folder)
    # As initialised, an image's tokens are all alike, and each query attends to a single key.
    torch.nn.init.normal_(model.model.vision_tower.patch_embedder.position_embedding_table)
    for layer in model.model.language_model.layers:
        torch.nn.init.constant_(layer.self_attn.q_norm.weight, 0.2)
    model.save_pretrained(folder)
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(**patches, max_soft_tokens=70),
        words,
        transformers.Gemma4VideoProcessor(**patches),
        image_seq_length=70,
    )
    processor.save_pretrained(folder)
    return model, processor


def gemma4_unified(folder):
    """As `gemma4`, with no vision tower."""
    words, patches = _gemma4_tokenizer(), _GEMMA4_PATCHES
    config = transformers.Gemma4UnifiedConfig(
        text_config=dict(GEMMA4_TEXT),
        vision_config=patches | {"mm_embed_dim": 32, "output_proj_dims": 32, "num_soft_tokens": 70},
        **_gemma4_token_ids(words),
    )
    model = save(transformers.Gemma4UnifiedForConditionalGeneration, config, folder)
    for layer in model.model.language_model.layers:
        torch.nn.init.constant_(layer.self_attn.q_norm.weight, 0.2)
    model.save_pretrained(folder)
    processor = transformers.Gemma4UnifiedProcessor(
        transformers.Gemma4UnifiedAudioFeatureExtractor(),
        transformers.Gemma4UnifiedImageProcessor(**patches, max_soft_tokens=70),
        words,
        transformers.Gemma4UnifiedVideoProcessor(**patches),
        image_seq_length=70,
    )
    processor.save_pretrained(folder)
    return model, processor


def text(count, first=0):
    return " ".join(f"w{(first + n) % 200}" for n in range(count))


def noise_image(seed):
    from PIL import Image

    pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(pixels.numpy())
