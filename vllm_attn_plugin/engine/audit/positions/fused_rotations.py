"""Audits the rotations that happen inside a fused operator, by the tables and layouts that it is given.

That is every indexer's, and that of a latent layer in a vendor's own class.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.audit.coverage import INDEXER_POSITIONS, POSITIONS
from vllm_attn_plugin.engine.audit.latent_audit import v4_layers
from vllm_attn_plugin.engine.audit.outcomes import OTHER_CODE, mended, refused
from vllm_attn_plugin.engine.audit.positions import comparison
from vllm_attn_plugin.engine.audit.positions.mends import Mender, rewrite
from vllm_attn_plugin.engine.audit.positions.tables import Blocks
from vllm_attn_plugin.engine.layers import BuiltLayer, RotaryTable
from vllm_attn_plugin.engine.state import forecast_of, state_of
from vllm_attn_plugin.models.comparison import Mismatch
from vllm_attn_plugin.models.findings import Finding
from vllm_attn_plugin.models.positions.response import Response, sample_positions
from vllm_attn_plugin.models.positions.rule import Layout, PositionRule

_INDEXER = "indexer_rotation"


class FusedRotations:
    def __init__(self, config: VllmConfig, model: Any, blocks: Blocks) -> None:
        self.blocks, self.fused = blocks, forecast_of(config).fused_latent
        self.policy, self.built = state_of(config).policy, state_of(config).layers
        self.uses_transformers = config.model_config.using_transformers_backend()
        self.v4 = v4_layers(model)
        self.layers = config.compilation_config.static_forward_context | self.v4
        self._rewritten: dict[int, Finding] = {}  # by the table's address

    def is_fused(self, name: str, layer: BuiltLayer) -> bool:
        """Whether `EngineRun` cannot measure the layer, as it is handed no rotated queries and keys."""
        if layer.spec.latent is None:
            return False
        forward = getattr(type(self.blocks.of(self.layers[name])), "forward", None)
        is_plain = self.uses_transformers or forward is MultiHeadLatentAttentionWrapper.forward
        return bool(self.fused) or not is_plain

    def audited(self, name: str, layer: BuiltLayer, mender: Mender) -> BuiltLayer:
        """`layer`, with what was found."""
        if not (layer.reference and (rule := layer.spec.latent)):
            return layer
        if self.is_fused(name, layer):
            layer = self._own(name, layer, layer.reference.positions, mender.length)
        return self._indexer(name, layer, mender) if rule.top_k and not rule.shares_list else layer

    def _own(self, name: str, layer: BuiltLayer, rule: PositionRule | None, length: int) -> BuiltLayer:
        """Only a vendor's V4 is mended. Any other operator may have copied its table already."""
        fused = None if name in self.v4 else self.fused
        if rule and rule.query_scaling and not fused:  # its class may scale queries out of sight
            rule = replace(rule, query_scaling=None)
            layer = replace(layer, not_compared=(*layer.not_compared, comparison.QUERY_SCALING))
        measure = partial(self._mismatches, name, layer, rule, ["rotary_emb"], fused and fused.layout, length)
        found = measure()
        if rule and self.fused and name in self.v4 and (tables := self._tables(name)):
            address = tables[0].cos.data_ptr()
            if found and not settings.skips(found[0].name) and self._has_one_rule(address):
                rewrite(tables, rule)
                mend, found = mended(found[0].name, str(found[0])), measure()
                self._rewritten |= {address: mend} if found == [] else {}
            if address in self._rewritten:  # for this layer, or for another that shares the table
                layer = replace(layer, findings=(*layer.findings, self._rewritten[address]))
        return _with(replace(layer, positions=None if found is None else rule), found, rule, POSITIONS)

    def _tables(self, name: str) -> list[RotaryTable]:
        return self.policy.rotary_tables(getattr(self.v4[name], "rotary_emb", None))

    def _has_one_rule(self, address: int) -> bool:
        """Whether all the layers that share this table ask for the same rotation."""
        sharing = (
            name for name in self.v4 if any(each.cos.data_ptr() == address for each in self._tables(name))
        )
        return len({each.positions for name in sharing if (each := self.built[name].reference)}) == 1

    def _indexer(self, name: str, layer: BuiltLayer, mender: Mender) -> BuiltLayer:
        assert layer.reference
        rule, fused = layer.reference.indexer_positions, None if name in self.v4 else self.fused
        names = ["rotary_emb"] if self.fused else ["indexer_rope_emb", "indexer_rotary_emb"]

        def measure() -> list[Mismatch] | None:
            found = self._mismatches(name, layer, rule, names, fused and fused.indexer_layout, mender.length)
            return found and [
                Mismatch(_INDEXER, f"an indexer with {each.asked}", each.built) for each in found
            ]

        owners = (self.layers[name], self.blocks.of(self.layers[name]))
        owner = next((each for each in owners if getattr(each, "indexer_rope_emb", None)), None)
        if (found := measure()) and rule and owner and not fused and not settings.skips(_INDEXER):
            mender.rotate_indexer(owner, rule)
            if measure() == []:
                return replace(layer, findings=(*layer.findings, mended(_INDEXER, str(found[0]))))
        return _with(layer, found, rule, INDEXER_POSITIONS)

    def _uses_tables_as_given(self, name: str) -> bool:
        """Whether the layer is in one of DeepSeek's blocks. Another class may reorder or rescale channels."""
        layer = self.layers[name]
        wrapper = self.blocks.of(layer)
        classes = {
            base.__name__
            for each in (layer, wrapper and self.blocks.of(wrapper))
            for base in type(each).__mro__
        }
        return name in self.v4 or bool(classes & {"DeepseekV2MLAAttention", "DeepseekV32Attention"})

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
        wrapper = self.blocks.of(module)
        owners = (module, getattr(module, "impl", None), wrapper, wrapper and self.blocks.of(wrapper))
        held = (getattr(owner, each, None) for owner in owners for each in names)
        rotary: Any = next((each for each in held if each is not None), None)
        tables = self.policy.rotary_tables(rotary)
        if rule is not None and not rule.frequencies and rotary is None:
            return []
        if (
            not (rule and tables)
            or (table := tables[0].cos).is_meta
            or table.shape[1:] != (len(rule.frequencies),)
        ):
            return None
        if len(table) < length:
            return [
                Mismatch(
                    comparison.ROTATION, f"a rotation at each of {length} positions", f"only {len(table)}"
                )
            ]
        layout = layout or (Layout.HALVES if getattr(rotary, "is_neox_style", False) else Layout.PAIRS)
        positions = sample_positions(length, rule.edges)
        cos, sin = (each[positions[0].to(table.device)].to("cpu", torch.float32) for each in tables[0])
        turned = torch.ones(len(cos), rule.head_size, device="cpu")
        for channels, values in zip(replace(rule, layout=layout).pairs, (cos - sin, cos + sin), strict=True):
            turned[:, channels] = values
        response = Response(positions, turned, turned, torch.finfo(table.dtype).eps)
        assert layer.reference
        found = list(comparison.mismatches(response, layer.spec, replace(layer.reference, positions=rule)))
        is_doubtful = any(each.name == comparison.ROTATION for each in found)
        return None if is_doubtful and not self._uses_tables_as_given(name) else found


def _with(
    layer: BuiltLayer, found: list[Mismatch] | None, rule: PositionRule | None, topic: str
) -> BuiltLayer:
    if found is None:
        return replace(layer, not_compared=(*layer.not_compared, topic))
    cure = f"Pass --max-model-len {min(rule.edges)}" if rule and rule.edges else OTHER_CODE
    return replace(
        layer, findings=(*layer.findings, *(refused(each.name, str(each), cure) for each in found))
    )
