"""Applies `prompt_spans` to the CPU runner's own model state."""

from vllm_attn_plugin.engine.patches.fixes.prompt_spans import edit_model_state
from vllm_attn_plugin.patching.patch import Patch

PATCH = Patch(
    "cpu_prompt_spans",
    purpose="On the CPU too, a bidirectional prompt is one span",
    reason="vLLM's CPU runner has a model state of its own",
    scope="The plugin's CPU platform",
    exit="Together with `prompt_spans`",
    edits={"vllm.v1.worker.cpu.model_states.default": edit_model_state},
    skippable=False,
)
