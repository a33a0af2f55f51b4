"""What one engine has learnt in this process. Two engines share none of it."""

from dataclasses import dataclass, field

from vllm.config import VllmConfig

from vllm_attn_plugin.checks.self_check import SelfCheck
from vllm_attn_plugin.engine.treatment import Treatment
from vllm_attn_plugin.models.findings import Finding, Outcome
from vllm_attn_plugin.models.spec import LayerSpec


@dataclass(frozen=True)
class BuiltLayer:
    """A dense layer, whichever backend serves it."""

    unmended: LayerSpec  # as vLLM alone builds it
    asked: LayerSpec  # with every mend, skipped ones too
    spec: LayerSpec  # as it runs
    treatment: Treatment
    drafter: bool = False
    compared: bool = False  # with a layer of the reference
    findings: tuple[Finding, ...] = ()
    not_compared: tuple[str, ...] = ()  # the properties of which the reading lost track

    @property
    def mends(self) -> tuple[str, ...]:
        return tuple(finding.name for finding in self.findings if finding.outcome is Outcome.MENDED)


@dataclass
class EngineRecord:
    self_check: SelfCheck = field(default_factory=SelfCheck)
    layers: dict[str, BuiltLayer] = field(default_factory=dict)
    # The layer whose constructor is running. vLLM tells neither its selector nor an impl which that is.
    building: BuiltLayer | None = None
    model_findings: list[Finding] = field(default_factory=list)
    reading_problem: str | None = None
    backend_is_forced: bool = False  # by the model's hook, where the user named another or none

    @property
    def findings(self) -> list[Finding]:
        of_layers = (finding for layer in self.layers.values() for finding in layer.findings)
        return list(dict.fromkeys([*self.model_findings, *of_layers]))

    @property
    def not_compared(self) -> list[str]:
        return list(dict.fromkeys(name for layer in self.layers.values() for name in layer.not_compared))

    @property
    def unchecked_reason(self) -> str | None:
        own = {name: layer for name, layer in self.layers.items() if not layer.drafter}
        if self.reading_problem or not own:
            return self.reading_problem or "it has no dense attention layer"
        if others := [name for name, layer in own.items() if not layer.compared]:
            return f"{len(others)} of its layers, such as {others[0]}, have no counterpart in its reference"
        return None

    @property
    def checked(self) -> bool:
        """Whether the model's dense layers were all compared with its reference."""
        return self.unchecked_reason is None


def record_of(config: VllmConfig) -> EngineRecord:
    # A drafter gets a `VllmConfig` of its own, but shares this section, which also lists the layers.
    return vars(config.compilation_config).setdefault("_vllm_attn_plugin_record", EngineRecord())
