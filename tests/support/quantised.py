"""Writes a linear layer's weight in each quantised format. Each also gives the weight that it holds."""

import torch

GROUP = 32


def fp8_blocks(weight):
    blocks = weight.unflatten(0, (-1, GROUP)).unflatten(2, (-1, GROUP))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    stored = (blocks / scale).to(torch.float8_e4m3fn)
    tensors = {"weight": stored.view(weight.shape), "weight_scale_inv": scale[:, 0, :, 0].contiguous()}
    return tensors, (stored.float() * scale).view(weight.shape)


def _by_rows(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scale).round().to(torch.int8), scale


def compressed_w8a8(weight):
    stored, scale = _by_rows(weight)
    return {"weight": stored, "weight_scale": scale}, stored * scale


def compressed_w4a16(weight):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    groups = weight.unflatten(1, (-1, GROUP))
    scale = groups.abs().amax(2, keepdim=True) / 7
    stored = (groups / scale).round().to(torch.int8)
    tensors = {"weight_packed": pack_to_int32(stored.flatten(1), 4), "weight_scale": scale[..., 0]}
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, (stored * scale).flatten(1)


def ascend_dynamic(weight):
    stored, scale = _by_rows(weight)
    return {"weight": stored, "weight_scale": scale, "weight_offset": torch.zeros_like(scale)}, stored * scale


def ascend_static(weight):
    (stored, scale), step, offset = _by_rows(weight), 0.04, 3
    tensors = {
        "weight": stored,
        "input_scale": torch.tensor([step]),
        "input_offset": torch.tensor([float(offset)]),
        "deq_scale": scale[:, 0] * step,
        "quant_bias": (-offset * stored.sum(1)).int(),
    }
    return tensors, stored * scale


def _in_groups(weight):
    """Values `[inputs, outputs]`, and zero points and scales `[groups, outputs]`."""
    groups = weight.T.unflatten(0, (-1, GROUP))
    scales = ((groups.amax(1) - groups.amin(1)) / 15).half().float()
    zeros = (-groups.amin(1) / scales).round().clamp(1, 15).int()
    values = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15).int()
    return values.flatten(0, 1), zeros, scales, ((values - zeros[:, None]) * scales[:, None]).flatten(0, 1).T


def awq(weight):
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

    values, zeros, scales, held = _in_groups(weight)
    packed = {"qweight": awq_pack(values, 4, *values.shape), "qzeros": awq_pack(zeros, 4, *zeros.shape)}
    return packed | {"scales": scales.half()}, held


def gptq(weight):
    from vllm.model_executor.layers.quantization.utils.quant_utils import pack_cols, pack_rows

    values, zeros, scales, held = _in_groups(weight)
    packed = {"qweight": pack_rows(values, 4, *values.shape), "qzeros": pack_cols(zeros - 1, 4, *zeros.shape)}
    return packed | {"scales": scales.half(), "g_idx": torch.arange(len(values)).int() // GROUP}, held


def _compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": {"type": "int", "symmetric": True} | weights}
    groups = {"group_0": group | {"input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


_DYNAMIC = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
# Each format's `quantization_config`. Ascend's have a file of their own instead.
CONFIGS = {
    fp8_blocks: {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
    compressed_w8a8: _compressed("int-quantized", {"num_bits": 8, "strategy": "channel"}, _DYNAMIC),
    compressed_w4a16: _compressed(
        "pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": GROUP}
    ),
    ascend_dynamic: None,
    ascend_static: None,
    awq: {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": GROUP},
}
