"""All that the plugin knows of one engine. It travels to the workers with vLLM's configuration."""

from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig

from vllm_attn_plugin.checks.route_table import Verdict
from vllm_attn_plugin.checks.self_check import SelfCheck
from vllm_attn_plugin.engine.layers import BuiltLayer, FusedLatent, LayerKind, Selection
from vllm_attn_plugin.engine.policy import Policy, host_policy
from vllm_attn_plugin.kernels.route import Route
from vllm_attn_plugin.models.findings import Finding
from vllm_attn_plugin.models.reading import Reading
from vllm_attn_plugin.models.spec import LayerSpec

_ATTRIBUTE = "_vllm_attn_plugin_state"


@dataclass
class Forecast:
    """What the configuration predicts of one model's layers. A layer as really built has the last word."""

    reading: Reading = field(default_factory=Reading)
    findings: list[Finding] = field(default_factory=list)  # about the whole model
    prompt_is_span: bool = False  # its bidirectional prompt runs as one span
    kinds: list[LayerKind] = field(default_factory=list)
    selections: dict[LayerSpec, Selection] = field(default_factory=dict)  # by the spec of each kind
    fused_latent: FusedLatent | None = None

    @property
    def specs(self) -> list[LayerSpec]:
        return [kind.spec for kind in self.kinds]

    @property
    def our_spans(self) -> list[LayerSpec]:
        """The kinds whose spans run on our kernels. That includes stock layers that are mended in place."""
        return [spec for spec, selection in self.selections.items() if spec.mask.spans and selection.is_ours]


@dataclass
class EngineState:
    """The state of one engine. Each stage of `lifecycle.py` fills the next group of fields."""

    policy: Policy

    target: Forecast | None = None
    drafter: Forecast | None = None
    # The selection that the user's settings ask for, by the name given to `--attention-backend`. A value of
    # None means `auto`.
    requests: dict[str | None, Selection | None] = field(default_factory=dict)
    unavailable_kernel: str | None = None  # a kernel that the user named, and that `auto` stands in for

    layers: dict[str, BuiltLayer] = field(default_factory=dict)
    # What is being built now. vLLM does not tell its selector or an impl which layer that is, nor tell a
    # layer which part of the model it is in.
    building: BuiltLayer | None = None
    building_tower: bool = False
    building_model: bool = False  # a multimodal model builds its language model as a model of its own

    self_check: SelfCheck = field(default_factory=SelfCheck)
    span_routes: dict[str, Route] = field(default_factory=dict)  # of stock layers whose image steps we run
    has_step_fields: bool = False  # a runner that withholds spans or flags has been patched to pass them

    probed: dict[str, Verdict] = field(default_factory=dict)  # by layer, if the probe tried its kind

    @property
    def findings(self) -> list[Finding]:
        of_layers = (finding for layer in self.layers.values() for finding in layer.findings)
        return list(dict.fromkeys([*(self.target.findings if self.target else ()), *of_layers]))

    @property
    def not_compared(self) -> list[str]:
        return list(dict.fromkeys(name for layer in self.layers.values() for name in layer.not_compared))

    @property
    def reading_problem(self) -> str | None:
        return self.target.reading.problem if self.target else None

    @property
    def unchecked_reason(self) -> str | None:
        own = {name: layer for name, layer in self.layers.items() if not layer.drafter}
        if self.reading_problem or not own:
            return self.reading_problem or "none of its attention layers is of a class that can be compared"
        if others := [name for name, layer in own.items() if not layer.compared]:
            return f"{len(others)} of its layers, such as {others[0]}, have no counterpart in its reference"
        return None

    @property
    def checked(self) -> bool:
        """Whether the model's layers were all compared with its reference."""
        return self.unchecked_reason is None


def state_of(config: VllmConfig) -> EngineState:
    # The state lives on `compilation_config`, which lists all layers. Drafters and sub-models share that,
    # though each gets a `VllmConfig` of its own.
    if _ATTRIBUTE not in vars(config.compilation_config):
        attach(config.compilation_config, EngineState(host_policy()))
    return vars(config.compilation_config)[_ATTRIBUTE]


def attach(compilation_config: Any, state: EngineState) -> None:
    vars(compilation_config)[_ATTRIBUTE] = state


def is_drafter(config: VllmConfig) -> bool:
    """Whether this is a draft model's own configuration. EAGLE's layers are built under the target's."""
    return config.model_config is not None and config.model_config.runner_type == "draft"


def forecast_of(config: VllmConfig) -> Forecast:
    """The forecast for this configuration's model. It is empty if there is no model."""
    state = state_of(config)
    return (state.drafter if is_drafter(config) else state.target) or Forecast()
