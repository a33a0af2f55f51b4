"""Turns a quantised linear layer's tensors into float32 weights, and says how it rounds its input."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vllm_attn_plugin.kernels.shape import FP8_DTYPES

Tensors = dict[str, torch.Tensor]  # one layer's, by the last part of their names
_PACKED = ("qweight", "weight_packed")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in its word


class UnknownFormatError(ValueError):
    """A layer is stored in a form that cannot be read."""


@dataclass(frozen=True)
class InputRounding:
    """How a layer quantises its input: by a fixed scale, or else by each row's largest value."""

    dtype: torch.dtype
    scale: float | None = None
    offset: float = 0.0

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        limit = (torch.finfo if self.dtype.is_floating_point else torch.iinfo)(self.dtype).max
        scale = self.scale or rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / limit
        stored = (rows / scale + self.offset).clamp(-limit, limit)
        return (
            (stored.to(self.dtype).float() if self.dtype.is_floating_point else stored.round()) - self.offset
        ) * scale


def is_quantised(names: Any) -> bool:
    return any(name in _PACKED or name.startswith(("weight_scale", "deq_scale")) for name in names)


class Quantisation:
    def __init__(self, folder: Path, config: dict[str, Any] | None) -> None:
        beside = (folder / name for name in ("quantize_config.json", "quant_config.json"))
        self.config = config or next((json.loads(path.read_text()) for path in beside if path.is_file()), {})
        self.is_ascends = (folder / "quant_model_description.json").is_file()

    def restore(self, layer: str, stored: Tensors) -> tuple[Tensors, InputRounding | None]:
        """The layer's `weight` and any `bias`."""
        method, bias = (
            self.config.get("quant_method"),
            {"bias": stored["bias"].float()} if "bias" in stored else {},
        )
        if method == "compressed-tensors":
            weight, rounding = self._compressed(layer, stored)
        elif "qweight" in stored:
            weight, rounding = self._in_groups(stored), None
        elif self.is_ascends and stored["weight"].dtype == torch.int8:
            return _ascend_w8a8(stored, bias)
        elif "weight" in stored and stored["weight"].dtype in FP8_DTYPES:
            weight = self._fp8(stored)
            rounding = InputRounding(torch.float8_e4m3fn, _number(stored.get("input_scale")))
        else:
            raise UnknownFormatError(
                f"its weights are stored as {method or 'an unknown format'}, which cannot be read"
            )
        return {"weight": weight} | bias, rounding

    def _fp8(self, stored: Tensors) -> torch.Tensor:
        weight = stored["weight"].float()
        scale = stored["weight_scale_inv" if "weight_scale_inv" in stored else "weight_scale"]
        scale = (
            2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
        )  # exponents alone
        if scale.numel() in (1, len(weight)) and not self.config.get("weight_block_size"):
            return weight.mul_(scale.view(-1, 1))
        rows, columns = self.config.get("weight_block_size") or (1, weight.shape[1] // scale.shape[1])
        for part, scales in zip(weight.split(rows), scale, strict=True):
            part.mul_(scales.repeat_interleave(columns)[: weight.shape[1]])
        return weight

    def _in_groups(self, stored: Tensors) -> torch.Tensor:
        """AWQ and GPTQ, whose own libraries need a GPU."""
        bits, scales = self.config.get("bits") or self.config.get("w_bit") or 4, stored["scales"].float()
        is_awq = stored["qweight"].shape[1] != scales.shape[1]
        if 32 % bits or (is_awq and bits != 4):
            raise UnknownFormatError(f"its weights are packed in {bits} bits, which cannot be read")
        if is_awq:
            values, zeros = (
                _unpacked(stored[name], 4)[..., _AWQ_ORDER].flatten(1) for name in ("qweight", "qzeros")
            )
        else:
            values = _unpacked(stored["qweight"].T, bits).flatten(1).T
            # The first version of the format stores each zero point less one.
            less = self.config.get("checkpoint_format") != "gptq_v2"
            zeros = (_unpacked(stored["qzeros"], bits).flatten(1) + less) % 2**bits
        size = self.config.get("group_size") or self.config.get("q_group_size") or -1
        groups = stored.get("g_idx", torch.arange(len(values)) // (size if size > 0 else len(values))).long()
        return ((values - zeros[groups]) * scales[groups]).T.contiguous()

    def _compressed(self, layer: str, stored: Tensors) -> tuple[torch.Tensor, InputRounding | None]:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationConfig

        config = QuantizationConfig.model_validate(self.config)
        schemes = list(config.config_groups.values())
        named = [each for each in schemes if any(_targets(target, layer) for target in each.targets)]
        scheme = next(iter(named), None) or next(each for each in schemes if "Linear" in each.targets)
        name = scheme.format or config.format
        compressor = BaseCompressor.get_value_from_registry(getattr(name, "value", name))
        weight = compressor.decompress(dict(stored), scheme)["weight"].float()
        if (inputs := scheme.input_activations) is None:
            return weight, None
        if inputs.num_bits < 8:
            raise UnknownFormatError(
                f"its inputs are rounded to {inputs.num_bits} bits, which hides any fault"
            )
        dtype = torch.int8 if inputs.type == "int" else torch.float8_e4m3fn
        scale, offset = (_number(stored.get(name)) for name in ("input_scale", "input_zero_point"))
        return weight, InputRounding(dtype, scale, offset or 0.0)


def _ascend_w8a8(stored: Tensors, bias: Tensors) -> tuple[Tensors, InputRounding]:
    weight = stored["weight"].float()
    if "deq_scale" not in stored:  # each row of the input is scaled as it comes
        zero_points = stored.get("weight_offset", torch.zeros(1)).float().view(-1, 1)
        weight = (weight - zero_points) * stored["weight_scale"].float().view(-1, 1)
        return {"weight": weight} | bias, InputRounding(torch.int8)
    # The operator computes (round(input / scale + offset) @ weight.T + quant_bias) * deq_scale.
    product = stored["deq_scale"]
    product = product.int().view(torch.float32) if product.dtype == torch.int64 else product.float()
    scale, offset = (float(stored[name].flatten()[0]) for name in ("input_scale", "input_offset"))
    constant = (stored["quant_bias"] + offset * weight.sum(1)) * product
    return {"weight": weight * (product / scale)[:, None], "bias": constant}, InputRounding(
        torch.int8, scale, offset
    )


def _unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)).bitwise_and_(2**bits - 1)


def _targets(target: str, layer: str) -> bool:
    return bool(re.match(target[3:], layer)) if target.startswith("re:") else target == layer


def _number(tensor: torch.Tensor | None) -> float | None:
    return None if tensor is None else float(tensor.float().max())
