"""What is refused on an engine that is newer than any we tested."""

import shlex
from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.engine.refusals import refusal
from vllm_attn_plugin.models.spec import Direction, MaskRule


def per_step_rules(mask: MaskRule) -> list[str]:
    """The parts of a rule that the runner passes in each step. The probe cannot test that it does so."""
    parts = {
        "bidirectional prompt": mask.bidirectional_prompt and mask.spans,
        "image spans": mask.spans and not mask.bidirectional_prompt,
        "prompt beside the window": mask.keeps_prompt,
        "causal flags": mask.direction is Direction.BY_SEQUENCE,
    }
    return [name for name, is_used in parts.items() if is_used]


def unproven(config: VllmConfig, rule: str, packages: tuple[str, ...]) -> Iterator[Exception]:
    """The refusal of `rule`, if one of `packages` is untested."""
    if newer := releases.untested(*packages):
        problem = NotImplementedError(
            f"{newer}, and no start-up check can prove this model's {rule} on it. "
            f"If `vllm-attn verify --model {shlex.quote(config.model_config.model)}` passes with your flags, "
            f"add {releases.REFUSAL} to {settings.SKIP_VARIABLE}."
        )
        yield refusal(releases.REFUSAL, problem)
