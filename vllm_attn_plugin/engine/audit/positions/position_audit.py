"""Compares each built layer's use of positions with the reference, mends it, and proves each mend."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.audit.coverage import POSITIONS, SECTIONS
from vllm_attn_plugin.engine.audit.outcomes import OTHER_CODE, mended, refused
from vllm_attn_plugin.engine.audit.positions import comparison
from vllm_attn_plugin.engine.audit.positions.comparison import QUERY_SCALING, ROTATION
from vllm_attn_plugin.engine.audit.positions.engine_run import EngineRun
from vllm_attn_plugin.engine.audit.positions.fused_rotations import FusedRotations
from vllm_attn_plugin.engine.audit.positions.mends import Mender, note_changed_modules
from vllm_attn_plugin.engine.audit.positions.tables import Blocks, reach
from vllm_attn_plugin.engine.audit.positions.weight_order import channel_order
from vllm_attn_plugin.engine.layers import BuiltLayer
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.models.comparison import Mismatch
from vllm_attn_plugin.models.disputes import OLD_ROTATION, dispute
from vllm_attn_plugin.models.findings import Finding, Outcome
from vllm_attn_plugin.models.identity import Component
from vllm_attn_plugin.models.positions.fitting import fit_rotation
from vllm_attn_plugin.models.positions.response import TOKENS, Response, sample_positions
from vllm_attn_plugin.models.positions.rule import PositionRule
from vllm_attn_plugin.models.spec import Direction


def audit_positions(config: VllmConfig, model: Any) -> list[Finding]:
    """Compare and mend a model that has just been built, update the state, and return the findings."""
    state = state_of(config)
    # vLLM builds a model under its own dtype, but serves it under float32, on which some arithmetic depends.
    with set_current_vllm_config(config), set_default_torch_dtype(torch.float32):
        audit = _Audit(config, model)
        layers = state.layers | audit.audited_layers()
        with audit.run.device:
            layers = {name: audit.fused.audited(name, layer, audit.mender) for name, layer in layers.items()}
    added = (
        each
        for name, layer in layers.items()
        for each in layer.findings
        if each not in state.layers[name].findings
    )
    findings = list(dict.fromkeys([*added, *audit.problems()]))
    state.layers |= layers
    if mends := sorted(each.text for each in findings if each.outcome is Outcome.MENDED):
        note_changed_modules(model, mends)
    return findings


class _Audit:
    def __init__(self, config: VllmConfig, model: Any) -> None:
        self.config, self.model = config, model
        self.blocks = Blocks(model)
        self.fused = FusedRotations(config, model, self.blocks)
        self.built = {
            name: layer
            for name, layer in state_of(config).layers.items()
            if _has_positions(layer) and not self.fused.is_fused(name, layer)
        }
        self.run = EngineRun(config, model, self.built)
        self.length = self.run.length
        self.mender = Mender(config, model, self.blocks, self.length)
        self.rules = {
            name: layer.reference.positions
            for name, layer in self.built.items()
            if layer.reference and layer.reference.positions
        }
        self.orders: dict[str, torch.Tensor | None] = {}  # where vLLM's layout is not the reference's
        self._orders_by_kind: dict[tuple, torch.Tensor | None] = {}
        self.responses: dict[str, Response] = {}
        self.doubtful: set[str] = set()  # the layers whose reference may be the wrong side
        self.by_row: dict[str, list[Mismatch]] = {}  # only on the Transformers backend

    def audited_layers(self) -> dict[str, BuiltLayer]:
        """The text layers, with what was found of their positions. Refusals are among the findings."""
        before = after = self._mismatches()
        with self.run.device:
            # A block that never calls its rotary embedding shows only once that is right.
            for mend in (self._replace_rotaries, self._add_steps, self._number_by_position):
                if wrong := {name: names for name, each in after.items() if (names := _not_skipped(each))}:
                    mend(self.mender, wrong)
                    after = self._mismatches()
        return {
            name: replace(
                layer,
                findings=(*layer.findings, *self._findings(name, before.get(name, []), after.get(name))),
                not_compared=(*layer.not_compared, *self._not_compared(name, name in after)),
                positions=self.rules[name] if name in after else None,
            )
            for name, layer in self.built.items()
        }

    def problems(self) -> Iterator[Finding]:
        """Refuse a `max_model_len` beyond the model's tables, whether or not it has a reference."""
        # A table that is too short for the reference's rule has its own finding.
        layers = self.config.compilation_config.static_forward_context
        others = (layer for name, layer in layers.items() if self._is_text(name) and name not in self.rules)
        if (rows := min(self._reach(others), self.run.embedding_rows or self.length)) < self.length:
            text = (
                f"vLLM admits {self.length} positions, and builds a table of {rows}, so a longer "
                "request would end the server"
            )
            yield refused("position_table", text, f"Pass --max-model-len {rows}", "position_table")

    def _is_text(self, name: str) -> bool:
        return name in self.built or name not in state_of(self.config).layers

    def _reach(self, layers: Iterable[Any]) -> int:
        tables = (rotary for layer in layers for rotary in self.blocks.rotaries(layer).values())
        return min([self.length, *filter(None, map(reach, tables))])

    def _mismatches(self) -> dict[str, list[Mismatch]]:
        """Measure the layers, and return the mismatches of those that could be compared."""
        if not self.built:
            return {}
        model = self.config.model_config
        axes = getattr(model, "mrope_num_dims", 3) if model.uses_mrope else 1
        edges = {edge for rule in self.rules.values() for edge in rule.edges}
        # A position beyond a table would take the device down.
        positions = sample_positions(self._reach(self.run.layers.values()), edges, axes)
        self.responses = self.run.responses(positions)
        if self.run.uses_transformers:
            rows = max(self.config.scheduler_config.max_num_batched_tokens, self.length)
            self.by_row = {
                name: list(comparison.by_row(self.responses.get(name, last), last))
                for name, last in self.run.responses(positions, max(rows - TOKENS, 1)).items()
            }
        found = {name: self._compare(name) if name in self.responses else None for name in self.rules}
        for name in self.rules:
            if all(each.name != ROTATION for each in found[name] or ()) and (lack := self._lack(name)):
                found[name] = [*(found[name] or ()), lack]
        return {name: mismatches for name, mismatches in found.items() if mismatches is not None}

    def _compare(self, name: str) -> list[Mismatch] | None:
        layer, response, rule = self.built[name], self.responses[name], self.rules[name]
        assert layer.reference
        found = list(comparison.mismatches(response, layer.spec, layer.reference))
        if found and (name in self.orders or comparison.has_other_layout(response, rule)):
            if (order := self._order(name)) is None:
                return None
            found = list(comparison.mismatches(response.reordered(order), layer.spec, layer.reference))
        return found or self.by_row.get(name, [])

    def _lack(self, name: str) -> Mismatch | None:
        """A mismatch that cannot be measured, because the rotary embedding would raise."""
        if (rows := self._reach([self.run.layers[name]])) < self.length:
            return Mismatch(ROTATION, f"a rotation at each of {self.length} positions", f"only {rows}")
        rotaries = self.blocks.rotaries(self.run.layers[name]).values()
        has_axes = self.config.model_config.uses_mrope and self.rules[name].axes
        if (
            has_axes
            and name not in self.responses
            and any(not hasattr(each, "mrope_section") for each in rotaries)
        ):
            return Mismatch(ROTATION, "M-RoPE", "a rotation with one axis")
        return None

    def _order(self, name: str) -> torch.Tensor | None:
        """For each of the reference's channels, the engine's. Blocks of one class and rule load alike."""
        block, reference = self.blocks.of(self.run.layers[name]), self.built[name].reference
        assert reference
        if (kind := (type(block), self.rules[name])) not in self._orders_by_kind:
            sizes = (reference.spec.head_size, reference.spec.num_heads)
            self._orders_by_kind[kind] = None if block is None else channel_order(self.model, block, *sizes)
        return self.orders.setdefault(name, self._orders_by_kind[kind])

    def _replace_rotaries(self, mender: Mender, wrong: dict[str, set[str]]) -> None:
        for name in (name for name, names in wrong.items() if ROTATION in names):
            layer, rule = self.built[name], self.rules[name]
            assert layer.reference
            if self.run.uses_transformers:
                if rule.dynamic:
                    mender.fix_dynamic_scaling(rule, not layer.spec.cached)
                else:
                    mender.rebuild_tables()
                continue
            order = self.orders.get(name)
            if order is not None and order.tolist() != sorted(
                order.tolist()
            ):  # the weights suit vLLM's layout
                rule = replace(rule, layout=fit_rotation(self.responses[name]).layout)
            if self._moves_channels(name, rule):
                self.doubtful.add(name)
                continue
            mender.rotate(
                self.run.layers[name], replace(layer.reference, positions=rule), not layer.spec.cached
            )

    def _moves_channels(self, name: str, rule: PositionRule) -> bool:
        """Whether `rule` turns more channels than vLLM does, or pairs them otherwise unasked.

        That is what a reference does when it overlooks a field, and following it would garble a right model.
        """
        rotaries = self.blocks.rotaries(self.run.layers[name]).values()
        if any(each.rotary_dim < 2 * len(rule.frequencies) for each in rotaries):
            return True
        is_stated = hasattr(self.config.model_config.hf_text_config, "rope_interleave")
        return (
            not is_stated
            and name in self.responses
            and comparison.has_other_layout(self.responses[name], rule)
        )

    def _add_steps(self, mender: Mender, wrong: dict[str, set[str]]) -> None:
        for name in filter(self.responses.__contains__, wrong):
            names, response, rule = wrong[name], self.responses[name], self.rules[name]
            rotates = ROTATION in names and not fit_rotation(response).frequencies
            scales = QUERY_SCALING in names and not len(response.misscaled(PositionRule(rule.head_size)))
            if rotates or scales:
                mender.add_steps(self.run.layers[name], rule, rotates, scales)

    def _number_by_position(self, mender: Mender, wrong: dict[str, set[str]]) -> None:
        for decoder_layer, names in self.run.decoder_layers.items():
            if any(name in wrong and self.by_row.get(name) for name in names):
                mender.number_by_position(decoder_layer)

    def _findings(self, name: str, before: list[Mismatch], after: list[Mismatch] | None) -> Iterator[Finding]:
        # A mend counts only if the layer was measured again, and found right.
        standing = {each.name for each in (before if after is None else after)}
        for mismatch in {each.name: each for each in (*(after or ()), *before)}.values():
            if mismatch.name in standing:
                yield refused(mismatch.name, str(mismatch), self._cure(name))
            else:
                yield mended(mismatch.name, str(mismatch))
        if (
            self.run.uses_transformers
            and getattr(self.built[name].reference, "dispute", None) == OLD_ROTATION
        ):
            text = "The Transformers backend runs code whose rotation later releases have changed"
            yield refused(ROTATION, text, "Upgrade transformers, or pass --model-impl vllm")
        if rule := self.rules.get(name):
            yield from self._length_findings(rule, self.built[name].spec.cached)

    def _length_findings(self, rule: PositionRule, cached: bool) -> Iterator[Finding]:
        if rule.short_up_to:
            yield dispute("longrope", length=rule.short_up_to)
        if rule.dynamic and cached:
            yield dispute("dynamic_rope", length=rule.dynamic.trained)
        graphs = self.config.compilation_config
        padded = (graphs.max_cudagraph_capture_size or 0) * bool(graphs.cudagraph_mode)
        if rule.dynamic and not cached and padded > (trained := rule.dynamic.trained):
            text = (
                f"Beyond {trained} tokens a sequence is rotated by its length, which a graph's "
                "padding would change"
            )
            yield refused(ROTATION, text, f"Pass --max-cudagraph-capture-size {trained}")

    def _cure(self, name: str) -> str:
        if name in self.doubtful:
            return "Either may be wrong. If the model was trained as vLLM builds it, lift this refusal"
        right_up_to = min([*self.rules[name].edges, self._reach(self.run.layers.values())])
        if right_up_to >= self.length:
            return OTHER_CODE
        return f"Pass --max-model-len {right_up_to}, or try another --model-impl"

    def _not_compared(self, name: str, is_compared: bool) -> Iterator[str]:
        layer, rule = self.built[name], self.rules.get(name)
        has_table = bool(self.blocks.rotaries(self.run.layers[name]))
        if layer.compared and not is_compared and (rule is None or rule.frequencies or has_table):
            yield POSITIONS
        elif rule and rule.frequencies and not rule.axes and self.config.model_config.uses_mrope:
            yield SECTIONS


def _has_positions(layer: BuiltLayer) -> bool:
    is_cross = layer.spec.cached and layer.spec.mask.direction is Direction.BIDIRECTIONAL
    return layer.id.component is Component.TEXT and not is_cross


def _not_skipped(mismatches: list[Mismatch]) -> set[str]:
    return {each.name for each in mismatches if not settings.skips(each.name)}
