"""Changes a built model's modules so that they follow a `PositionRule`. The audit measures the result."""

import inspect
from copy import copy
from types import MethodType
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from vllm_attn_plugin.engine.audit.positions import modules
from vllm_attn_plugin.engine.audit.positions.tables import Blocks, reach
from vllm_attn_plugin.engine.layers import RotaryTable
from vllm_attn_plugin.models.positions.rule import Layout, PositionRule, QueryScaling
from vllm_attn_plugin.models.reading import ReferenceLayer


def note_changed_modules(model: Any, mends: list[str]) -> None:
    """Tell vLLM's compile cache, and its reloading of weights, that the model is not as vLLM built it."""
    # The cache's key covers every variable that vLLM knows, and nothing else that a plugin can set.
    envs.environment_variables["VLLM_ATTN_PLUGIN_MENDS"] = mends.copy
    record_metadata_for_reloading(model)


def rewrite(tables: list[RotaryTable], rule: PositionRule) -> None:
    """Make tables follow `rule` in place, for operators that find them by other ways than their module."""
    angles = rule.angles(torch.arange(len(tables[0].cos), device="cpu")[None])
    values = [each * rule.magnitude**0.5 for each in (angles.cos(), angles.sin())]
    for table in tables:
        for view, own in zip(table, values, strict=True):
            view.copy_(own)


class Mender:
    def __init__(self, config: VllmConfig, model: Any, blocks: Blocks, length: int) -> None:
        self.model, self.blocks = model, blocks
        self.length, self.dtype = length, config.model_config.dtype
        self.uses_mrope = config.model_config.uses_mrope
        self._rotaries: dict[tuple, torch.nn.Module] = {}  # so that layers share a table, as they did
        self._rebuilt: set[torch.nn.Module] = set()
        self.text_config = config.model_config.hf_text_config

    def rotate(self, layer: Any, reference: ReferenceLayer, whole_sequences: bool) -> None:
        """Replace the rotary embedding in the layer's block.

        The old one is left alone: others may share it.
        """
        rule = reference.positions
        assert rule
        # A constant of the whole head is no part of the rotation.
        magnitude = round((rule.magnitude / (rule.plain_magnitude or reference.input_scale or 1)) ** 0.5, 6)
        for name, old in self.blocks.rotaries(layer).items():
            if (key := (old, rule, magnitude, whole_sequences)) not in self._rotaries:
                self._rotaries[key] = self._rotary(*key)
            setattr(self.blocks.of(layer), name, self._rotaries[key])

    def rotate_indexer(self, owner: Any, rule: PositionRule) -> None:
        """`owner` holds the indexer's rotary embedding."""
        if (
            key := (owner.indexer_rope_emb, rule, round(rule.magnitude**0.5, 6), False)
        ) not in self._rotaries:
            self._rotaries[key] = self._rotary(*key)
        owner.indexer_rope_emb = self._rotaries[key]
        if hasattr(owner, "_index_rope_interleave"):  # CUDA's class tells its kernels by this
            owner._index_rope_interleave = rule.layout is Layout.PAIRS

    def add_steps(self, layer: Any, rule: PositionRule, rotates: bool, scales: bool) -> None:
        """Rotate or scale the layer's input, where its block does not."""
        block, rotaries = self.blocks.of(layer), list(self.blocks.rotaries(layer).values())
        names = list(inspect.signature(block.forward).parameters) if block else []
        if block is None or "positions" not in names:
            return
        steps = modules.MissingSteps(
            names.index("positions"),
            rotaries[0] if rotates and len(rotaries) == 1 else None,
            rule.query_scaling if scales and isinstance(rule.query_scaling, QueryScaling) else None,
        )
        block.register_forward_pre_hook(steps.on_block, with_kwargs=True)
        layer.register_forward_pre_hook(steps.on_layer)

    def number_by_position(self, decoder_layer: torch.nn.Module) -> None:
        """On the Transformers backend, give positions to a block that numbers its tokens itself."""
        decoder_layer.register_forward_pre_hook(modules.number_by_position, with_kwargs=True)

    def fix_dynamic_scaling(self, rule: PositionRule, whole_sequences: bool) -> None:
        """On the Transformers backend, replace each rotary embedding that rescales itself as it runs."""
        assert rule.dynamic
        for parent in list(self.model.modules()):
            for name, old in list(parent.named_children()):
                if getattr(old, "rope_type", None) == "dynamic" and hasattr(old, "max_seq_len_cached"):
                    _, sines = old(torch.zeros(1, dtype=torch.float32), torch.ones(1, 1, dtype=torch.long))[
                        :2
                    ]
                    layout = Layout.PAIRS if sines[0, 0, 0] == sines[0, 0, 1] else Layout.HALVES
                    angles = modules.DynamicAngles(rule.frequencies, rule.dynamic, whole_sequences)
                    setattr(parent, name, modules.TransformersRotary(angles, layout))

    def rebuild_tables(self) -> None:
        """On the Transformers backend, compute tables in float32. Some classes use the model's dtype."""
        for module in self.model.modules():
            is_rotary = "Rotary" in type(module).__name__ and module not in self._rebuilt
            if is_rotary and list(inspect.signature(type(module)).parameters)[:1] == ["config"]:
                module._buffers.update(type(module)(getattr(module, "config", self.text_config))._buffers)
                self._rebuilt.add(module)

    def _rotary(self, old: Any, rule: PositionRule, magnitude: float, whole_sequences: bool) -> Any:
        if rule.dynamic and whole_sequences:
            return modules.WholeSequenceRotary(rule, rule.dynamic)
        # A video's positions in M-RoPE can exceed its number of tokens.
        rows = max(self.length, (reach(old) or 0) * self.uses_mrope)
        if not rule.frequencies:
            rule, magnitude = PositionRule(rule.head_size, (0.0,) * (old.rotary_dim // 2)), 1.0
        angles = rule.angles(torch.arange(rows)[None])
        table = (torch.cat([angles.cos(), angles.sin()], -1) * magnitude).to(self.dtype)
        rotary = copy(old if self._suits(old, rule) else self._new_rotary(old, rule))
        rotary._buffers = rotary._buffers | {"cos_sin_cache": table}
        rotary._forward_method = MethodType(rotary._forward_method.__func__, rotary)  # it was the original's
        if getattr(rotary, "cos_sin_cache_bf16", None) is not None:
            rotary._buffers["cos_sin_cache_bf16"] = table.bfloat16()
        return rotary

    def _suits(self, old: Any, rule: PositionRule) -> bool:
        """Whether `old` turns the channels that `rule` does, so that only its table has to change."""
        channels = (old.rotary_dim, getattr(old, "is_neox_style", None))
        return channels == (2 * len(rule.frequencies), rule.layout is Layout.HALVES) and all(
            getattr(old, name, None) == value for name, value in self._sections(rule).items()
        )

    def _new_rotary(self, old: Any, rule: PositionRule) -> Any:
        """The platform's own rotary embedding for these channels, with a table that is yet to be replaced."""
        width = 2 * len(rule.frequencies)
        share = min((width + 0.5) / old.head_size, 1.0)  # vLLM rounds the product down
        parameters = {"rope_type": "default", "partial_rotary_factor": share} | self._sections(rule)
        return get_rope(old.head_size, 1, rule.layout is Layout.HALVES, parameters, self.dtype)

    def _sections(self, rule: PositionRule) -> dict[str, Any]:
        """M-RoPE's options for the rule's axes, if vLLM's two arrangements can state them."""
        sections = [rule.axes.count(axis) for axis in range(3)]
        in_turn = tuple(pair % 3 * (pair < 3 * sections[pair % 3]) for pair in range(len(rule.axes)))
        if not (self.uses_mrope and rule.axes and rule.axes in (in_turn, tuple(sorted(rule.axes)))):
            return {}
        return {"mrope_section": sections, "mrope_interleaved": rule.axes == in_turn}
