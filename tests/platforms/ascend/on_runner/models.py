"""Tiny models for vllm-ascend's runners. Layers that only CANN can run are silenced, in the reference too."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.test_images import prompt
from tests.support import tiny_models
from tests.support.layers import allow_float16, pristine

# Stock's sinks need bfloat16, which is eight times as coarse as float16.
BFLOAT16_TOLERANCE = 0.3


class Silent(torch.nn.Module):
    def __init__(self, *args, **kwargs):
        super().__init__()

    def forward(self, hidden_states):
        return torch.zeros_like(hidden_states)


def gpt_oss(folder, monkeypatch):
    """Without its experts."""
    reference = tiny_models.gpt_oss(folder, window=4)
    for layer in reference.model.layers:
        layer.mlp.forward = lambda states: (torch.zeros_like(states), None)
    path = folder / "model.safetensors"
    kept = {name: tensor.bfloat16() for name, tensor in load_file(path).items() if ".mlp." not in name}
    save_file(kept, path, metadata={"format": "pt"})
    monkeypatch.setattr("vllm.model_executor.models.gpt_oss.MLPBlock", Silent)
    monkeypatch.setattr("vllm.model_executor.models.gpt_oss.TransformerBlock.mlp_cls", Silent, raising=False)
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return reference


def hybrid_encoder(folder, monkeypatch):
    """A bidirectional Qwen3.5. Its Gated DeltaNet layers keep their state and builders, but add nothing."""
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
    from vllm.model_executor.models import qwen3_next

    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [4, 2, 2],
    }
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=tiny_models.DECODER_SHAPE
        | linear
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "rope_parameters": rope,
            "is_causal": False,
        },
        vision_config={
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 128,
        },
        is_causal=False,
    )
    reference = tiny_models.save(
        transformers.Qwen3_5ForConditionalGeneration, config, folder
    ).model.language_model
    reference.layers[0].linear_attn.forward = lambda hidden_states, **_: torch.zeros_like(hidden_states)

    def silent(layer, hidden_states, output=None):
        return torch.zeros_like(hidden_states) if output is None else output.zero_()

    monkeypatch.setattr(QwenGatedDeltaNetAttention, "forward", silent)
    # vllm-ascend fuses this layer's norms and rotation in a kernel of its own.
    plain = pristine(qwen3_next.__name__).Qwen3NextAttention.forward
    monkeypatch.setattr(qwen3_next.Qwen3NextAttention, "forward", plain)
    return reference


def mimo(folder):
    """MiMo-V2-Flash with dense MLPs: keys of 192 and values of 128, and sinks in its sliding layer."""
    rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.334}
    layer_types = ["full_attention", "sliding_attention"]
    for_vllm = {
        "hybrid_layer_pattern": [0, 1],
        "layernorm_epsilon": 1e-5,
        "partial_rotary_factor": 0.334,
        "sliding_window_size": 24,
        "add_swa_attention_sink_bias": True,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
    }
    config = transformers.MiMoV2FlashConfig(
        **tiny_models.DECODER_SHAPE | for_vllm | {"head_dim": 192, "initializer_range": 0.1},
        layer_types=layer_types,
        mlp_layer_types=["dense"] * 2,
        rope_parameters={name: dict(rope) for name in layer_types},
    )
    reference = tiny_models.save(transformers.MiMoV2FlashForCausalLM, config, folder)
    torch.nn.init.normal_(reference.model.layers[1].self_attn.sinks, mean=2.0)
    reference.save_pretrained(folder)
    return reference


def gemma(name, folder, monkeypatch):
    """The model, its engine's options, and requests with images."""
    allow_float16(monkeypatch)
    if name == "gemma3":
        model, marker, limits = tiny_models.gemma3(folder), "<start_of_image>", {"image": 2}
    else:
        model, marker, limits = tiny_models.gemma4(folder), "<image_soft_token>", {"image": 2, "video": 0}
        _clamp_images(monkeypatch, model[0].config.text_config.sliding_window)
    requests = [
        prompt(f"w1 w2 w3 {marker} w4 w5 {marker} w6 w7", 1, 2),
        prompt(f"{tiny_models.text(90)} {marker} w1 w2", 3),
    ]
    return model, {"limit_mm_per_prompt": limits, "max_num_batched_tokens": 100}, requests


def _clamp_images(monkeypatch, window):
    """transformers 5.5 lets an image outgrow Gemma 4's window. Its later releases, and the plugin, do not."""
    code = transformers.models.gemma4.modeling_gemma4
    if unclamped := getattr(code, "token_type_ids_mask_function", None):

        def clamped(*types):
            shares_image = unclamped(*types)
            return lambda batch, head, row, key: shares_image(batch, head, row, key) & (row - key < window)

        monkeypatch.setattr(code, "token_type_ids_mask_function", clamped)


def eagle(folder):
    """The options for an untrained drafter of one layer, which shares the target's embeddings and head."""
    config = transformers.LlamaConfig(**tiny_models.DECODER_SHAPE | {"num_hidden_layers": 1})
    layers = tiny_models.save(transformers.LlamaForCausalLM, config, folder).model.layers
    weights = {
        f"layers.{name}": each for name, each in layers.state_dict().items() if "input_layernorm" not in name
    }
    weights["fc.weight"] = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return {"method": "eagle", "model": str(folder), "num_speculative_tokens": 2}


def eagle3(folder):
    """As `eagle`, but its layer reads an embedding beside three of the target's states, and it has a head."""
    shape = tiny_models.DECODER_SHAPE | {"num_hidden_layers": 1}
    config = transformers.LlamaConfig(**shape, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    model, width = tiny_models.save(transformers.LlamaForCausalLM, config, folder), config.hidden_size
    weights = {
        f"midlayer.{name}": each.repeat(1, 2)
        if name.split(".")[1] in ("q_proj", "k_proj", "v_proj")
        else each
        for name, each in model.model.layers[0].state_dict().items()
    }
    weights |= {name: torch.ones(width) for name in ("midlayer.hidden_norm.weight", "norm.weight")}
    weights |= {"fc.weight": 0.1 * torch.randn(width, 3 * width), "lm_head.weight": model.lm_head.weight.data}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 2}
