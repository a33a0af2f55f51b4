"""Audits the rotations that happen inside a fused operator, by the tables and layouts that it is given.

That is every indexer's, and that of a latent layer in a vendor's own class.
"""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from vllm_attn_plugin.engine.audit.coverage import INDEXER_POSITIONS, POSITIONS
from vllm_attn_plugin.engine.audit.latent_audit import v4_layers
from vllm_attn_plugin.engine.audit.outcomes import OTHER_CODE, refused
from vllm_attn_plugin.engine.audit.positions import comparison
from vllm_attn_plugin.engine.audit.positions.tables import Blocks
from vllm_attn_plugin.engine.layers import BuiltLayer
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.models.comparison import Mismatch
from vllm_attn_plugin.models.positions.response import Response, sample_positions
from vllm_attn_plugin.models.positions.rule import Layout, PositionRule


class FusedRotations:
    def __init__(self, config: VllmConfig, model: Any, blocks: Blocks) -> None:
        self.blocks, self.fused = blocks, forecast_of(config).fused_latent
        self.v4 = v4_layers(model)
        self.layers = config.compilation_config.static_forward_context | self.v4

    def is_fused(self, name: str, layer: BuiltLayer) -> bool:
        """Whether `EngineRun` cannot measure the layer, as it is handed no rotated queries and keys."""
        if layer.spec.latent is None:
            return False
        forward = getattr(type(self.blocks.of(self.layers[name])), "forward", None)
        return bool(self.fused) or forward is not MultiHeadLatentAttentionWrapper.forward

    def audited(self, name: str, layer: BuiltLayer, length: int) -> BuiltLayer:
        """`layer`, with what was found. No mend is tried: an operator may have copied its table already."""
        if not (layer.reference and layer.spec.latent):
            return layer
        fused = None if name in self.v4 else self.fused
        if self.is_fused(name, layer):
            rule = layer.reference.positions
            # Another class may scale queries out of sight.
            unseen = rule is not None and rule.query_scaling is not None and not fused
            rule = rule and replace(rule, query_scaling=None) if unseen else rule
            found = self._mismatches(name, layer, rule, ["rotary_emb"], fused and fused.layout, length)
            layer = _with(layer, found, rule, POSITIONS)
            layer = replace(
                layer,
                positions=None if found is None else rule,
                not_compared=(*layer.not_compared, *[comparison.QUERY_SCALING] * unseen),
            )
        assert layer.reference and layer.spec.latent
        if layer.spec.latent.top_k and not layer.spec.latent.shares_list:
            rule, names = layer.reference.indexer_positions, ["indexer_rope_emb", "indexer_rotary_emb"]
            names = ["rotary_emb"] if fused else names
            found = self._mismatches(name, layer, rule, names, fused and fused.indexer_layout, length)
            renamed = found and [
                Mismatch("indexer_rotation", f"an indexer with {each.asked}", each.built) for each in found
            ]
            layer = _with(layer, renamed, rule, INDEXER_POSITIONS)
        return layer

    def _mismatches(
        self,
        name: str,
        layer: BuiltLayer,
        rule: PositionRule | None,
        names: list[str],
        layout: Any,
        length: int,
    ) -> list[Mismatch] | None:
        """None if there is nothing to compare."""
        module = self.layers[name]
        owners = (module, getattr(module, "impl", None), self.blocks.of(module))
        held = (getattr(owner, each, None) for owner in owners for each in names)
        rotary: Any = next((each for each in held if each is not None), None)
        table = getattr(rotary, "cos_sin_cache", None)
        if rule is not None and not rule.frequencies and rotary is None:
            return []
        if (
            not (rule and torch.is_tensor(table))
            or table.is_meta
            or table.shape[1:] != (2 * len(rule.frequencies),)
        ):
            return None
        if len(table) < length:
            return [
                Mismatch(
                    comparison.ROTATION, f"a rotation at each of {length} positions", f"only {len(table)}"
                )
            ]
        layout = layout or (Layout.HALVES if rotary.is_neox_style else Layout.PAIRS)
        positions = sample_positions(length, rule.edges)
        cos, sin = table[positions[0].to(table.device)].to("cpu", torch.float32).chunk(2, 1)
        turned = torch.ones(len(cos), rule.head_size, device="cpu")
        for channels, values in zip(replace(rule, layout=layout).pairs, (cos - sin, cos + sin), strict=True):
            turned[:, channels] = values
        response = Response(positions, turned, turned, torch.finfo(table.dtype).eps)
        assert layer.reference
        return list(comparison.mismatches(response, layer.spec, replace(layer.reference, positions=rule)))


def _with(
    layer: BuiltLayer, found: list[Mismatch] | None, rule: PositionRule | None, topic: str
) -> BuiltLayer:
    if found is None:
        return replace(layer, not_compared=(*layer.not_compared, topic))
    cure = f"Pass --max-model-len {min(rule.edges)}" if rule and rule.edges else OTHER_CODE
    return replace(
        layer, findings=(*layer.findings, *(refused(each.name, str(each), cure) for each in found))
    )
