"""What start-up records about attention layers: plain data, shared by all of its stages."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vllm_attn_plugin.kernels.route import Route
from vllm_attn_plugin.models.findings import Finding, Outcome
from vllm_attn_plugin.models.identity import Component, LayerId
from vllm_attn_plugin.models.positions.rule import Layout, PositionRule
from vllm_attn_plugin.models.reading import ReferenceLayer
from vllm_attn_plugin.models.spec import LayerSpec


@dataclass(frozen=True)
class Selection:
    """Which backend a layer, or a whole model, is given."""

    kernel: str | None  # None leaves it on the stock backend
    reason: str  # completes "because ..."
    stock_faults: tuple[str, ...] = ()  # what the stock backend alone gets wrong
    mends: tuple[str, ...] = ()  # the patches that mend the stock backend in place
    lost: tuple[str, ...] = ()  # features of the stock backend that this selection costs

    @property
    def is_ours(self) -> bool:
        """Whether the plugin replaces or mends the stock backend."""
        return bool(self.kernel or self.mends)


@dataclass(frozen=True)
class FusedLatent:
    """What a vendor's latent layer does by itself, whatever the model's modules hand it."""

    layout: Layout
    indexer_layout: Layout
    top_k: int | None = None  # if its operator has a fixed one


class RotaryTable(NamedTuple):
    """Views, as `[positions, pairs]`, of the tensors that serve."""

    cos: torch.Tensor
    sin: torch.Tensor


@dataclass(frozen=True)
class LayerKind:
    """Layers that differ in nothing but their scale."""

    name: str
    count: int
    spec: LayerSpec


@dataclass(frozen=True, kw_only=True)
class AuditedLayer:
    """A layer as vLLM builds it, as the model asks for it, and as it will run."""

    id: LayerId
    unmended: LayerSpec  # as vLLM alone builds it
    asked: LayerSpec  # as the model asks: with every mend, even those that the user skips
    spec: LayerSpec  # as it runs
    reference: ReferenceLayer | None = None  # the layer that it was compared with
    positions: PositionRule | None = None  # set once the built model's use of positions was compared with it
    findings: tuple[Finding, ...] = ()
    not_compared: tuple[str, ...] = ()  # the properties that could not be read from the reference

    @property
    def compared(self) -> bool:
        return self.reference is not None

    @property
    def drafter(self) -> bool:
        return self.id.component is Component.DRAFTER

    @property
    def mends(self) -> tuple[str, ...]:
        return tuple(finding.name for finding in self.findings if finding.outcome is Outcome.MENDED)


@dataclass(frozen=True, kw_only=True)
class BuiltLayer(AuditedLayer):
    """An audited layer that has its backend."""

    selection: Selection


class RoutedImpl(ABC):
    """What start-up needs from the impl of a layer that runs on one of our kernels."""

    spec: LayerSpec
    route: Route
    self_checked = False
    checked_early = False  # whether its platform ran the self-check before the metadata builder was made

    @abstractmethod
    def run_self_check(self, layer: Any, config: Any, block_size: int, device: torch.device) -> None:
        """Self-check the layer's kernel on the device, and fall back to another if it is wrong."""
