"""Whether a mismatch with the reference is mended, disputed or refused."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.compat import takes_scale_as_it_runs
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.refusals import refusal
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.models.comparison import Mismatch
from vllm_attn_plugin.models.disputes import dispute
from vllm_attn_plugin.models.findings import Finding, Outcome
from vllm_attn_plugin.models.reading import Reading
from vllm_attn_plugin.models.spec import Direction, LayerSpec

_PLAIN_CLASSES = ("Attention", "EncoderOnlyAttention", "ChunkedLocalAttention")
_PROMPT_CLASS = "PrefillPrefixLMAttention"
# A mend of one of these fields changes the layer's class, so only the listed classes can have it. Any other
# class would lose its own behaviour.
_MENDABLE_CLASSES = {
    "mask.direction": _PLAIN_CLASSES,
    "mask.chunk": _PLAIN_CLASSES,
    "mask.bidirectional_prompt": (_PROMPT_CLASS,),
}
# The cure for a mismatch that no option of the checkpoint explains.
OTHER_CODE = "Try another --model-impl, or serve it with transformers, and report it"


def judge(
    config: VllmConfig, mismatch: Mismatch, built: LayerSpec, layer_class: str, arguments: dict[str, Any]
) -> Finding | None:
    """The outcome of a mismatch in the layer `built`. None if it changes no result.

    A mismatch is mended if it has a mend, and otherwise refused. The cases here are the exceptions.
    """
    model, reading = config.model_config, forecast_of(config).reading
    name, text = mismatch.name, str(mismatch)
    if _is_harmless(model, name, layer_class):
        return None
    if name == "window" and _is_cache_window(reading, built.mask.window) and model.runner_type == "generate":
        return dispute("unread_window")
    if cure := _cure_in_options(model, reading, mismatch, built):
        return refused(name, text, cure)
    if mismatch.mend is None or layer_class not in _MENDABLE_CLASSES.get(mismatch.field, [layer_class]):
        return refused(name, text, OTHER_CODE)
    if name == "direction" and model.runner_type != "pooling":
        return refused(name, text, "Pass --runner pooling, or serve a causal checkpoint")
    if name == "direction" and arguments.get("kv_sharing_target_layer_name"):
        cure = "Its layers share keys through a cache, which an encoder lacks. Serve a causal checkpoint"
        return refused(name, text, cure, "shared_encoder_keys")
    return mended(name, text)


def mended(name: str, text: str) -> Finding:
    """The finding for a mend, which the user may have skipped."""
    return _unless_skipped(Finding(name, Outcome.MENDED, text), name)


def refused(name: str, text: str, cure: str, lifted_by: str = "unlike_reference") -> Finding:
    """The finding for a refusal. Skipping either `name` or `lifted_by` lifts it."""
    return _unless_skipped(Finding(name, Outcome.REFUSED, text, cure, lifted_by), name, lifted_by)


def refusals_for(findings: Iterable[Finding]) -> list[Exception]:
    return [
        refusal(each.refusal, NotImplementedError(f"{each.text}. {each.cure}."))
        for each in findings
        if each.outcome is Outcome.REFUSED
    ]


def log_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.outcome is not Outcome.REFUSED:
            log = logger.info_once if finding.outcome is Outcome.DISPUTED else logger.warning_once
            log("vllm-attn-plugin: %s (%s). %s.", finding.outcome.value, finding.name, finding.text)


def _unless_skipped(finding: Finding, *names: str) -> Finding:
    if not any(map(settings.skips, names)):
        return finding
    text = f"{finding.text}. It is served that way because of {settings.SKIP_VARIABLE}"
    return replace(finding, outcome=Outcome.SKIPPED, text=text)


def _is_harmless(model: ModelConfig, name: str, layer_class: str) -> bool:
    if name == "bidirectional_prompt":
        return model.is_multimodal_model and layer_class != _PROMPT_CLASS  # `audit_model` reports this one
    if name == "direction":  # a prompt layer sees all of a prompt, and pooling generates nothing
        return model.runner_type == "pooling" and layer_class == _PROMPT_CLASS
    return name == "scale" and model.using_transformers_backend() and takes_scale_as_it_runs()


def _is_cache_window(reading: Reading, window: int | None) -> bool:
    """Whether `window` is one that transformers applies only to its cache, and in none of its masks."""
    return (
        window is not None and reading.cache_window is not None and not any(m.window for m in reading.masks)
    )


def _cure_in_options(
    model: ModelConfig, reading: Reading, mismatch: Mismatch, built: LayerSpec
) -> str | None:
    """The cure for a mismatch that an option causes, or None. Only the user knows which side is meant."""
    name, mask, masks = mismatch.name, built.mask, reading.masks
    if name == "window" and model.disable_sliding_window and mask.window is None:
        window = mismatch.mended(built).mask.window
        return f"Leave --disable-sliding-window out, or pass --max-model-len {window}"
    if name == "window" and not any(each.window for each in masks):
        # If the window is not unread, the reference's configuration has turned off one that vLLM's still
        # holds, and that can be mended.
        is_unread = _is_cache_window(reading, mask.window) or mask.window != model.get_sliding_window()
        return _drop_field(model, "window", mask.window) if is_unread else None
    if name == "chunks" and not any(each.chunk for each in masks):
        return _drop_field(model, "chunk", mask.chunk)
    if name == "softcap" and mismatch.mend is None:
        return _drop_field(model, "cap", built.scores.softcap)
    says_bidirectional = getattr(model.hf_text_config, "is_causal", True) is False
    if name == "direction" and says_bidirectional and mask.direction is Direction.BIDIRECTIONAL:
        return _drop_field(model, "is_causal", False)
    if name == "direction" and built.scores.alibi:
        return "No backend has the reference's ALiBi bias for later keys. Serve a causal checkpoint"
    return None


def _drop_field(model: ModelConfig, word: str, value: Any) -> str:
    text_config = model.hf_text_config
    fields = [name for name, stated in vars(text_config).items() if word in name and stated == value]
    if not fields:
        return OTHER_CODE
    override = f'{{"{fields[0]}": {"true" if value is False else "null"}}}'
    if vars(model.hf_config).get("text_config") is text_config:
        override = f'{{"text_config": {override}}}'
    return (
        f"vLLM goes by the checkpoint's {fields[0]}. To follow transformers, pass --hf-overrides "
        f"'{override}'. If the model was trained as vLLM builds it, lift this refusal"
    )
