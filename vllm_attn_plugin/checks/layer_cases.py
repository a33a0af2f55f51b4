"""A few small batches that between them use every part of the rule that a layer can meet."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from vllm_attn_plugin.checks.case import Case
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.rule import Visibility

# A small window puts both its edges in a small batch. The layer's own is tried too, up to this size.
SMALL_WINDOW, MAX_OWN_WINDOW = 7, 4096
_SPANS = ((3, 9), (9, 14))


def cases_for(spec: LayerSpec) -> Iterator[Case]:
    features, window = spec.features, spec.mask.window
    case = partial(
        Case,
        layout="packed",
        heads=spec.num_heads,
        kv_heads=spec.num_kv_heads,
        head_size=spec.head_size,
        value_size=spec.value_size if Feature.VALUE_SIZE in features else None,
        softcap=2.0 if Feature.SOFTCAP in features else None,  # low enough to show
        sinks=Feature.SINKS in features,
        alibi=Feature.ALIBI in features,
        fp8=spec.kv_dtype if Feature.FP8 in features else None,
    )
    windowed = Feature.WINDOW in features
    rule = partial(
        Visibility, window=SMALL_WINDOW if windowed else None, prefix=4 if Feature.PREFIX in features else 0
    )
    suffix = ", window" * windowed + ", prefix" * (Feature.PREFIX in features)
    # A prompt, a chunk that crosses a page, and a decode. A windowed encoder has only prompts.
    lengths = [(20, 20), (36, 140), (1, 131)] if spec.cached or not windowed else [(20, 20), (70, 70), (1, 1)]

    for feature, causal in ((Feature.CAUSAL, True), (Feature.BIDIRECTIONAL, False)):
        if feature not in features:
            continue
        topic = feature.name.lower() + suffix
        yield case(topic, tuple(rule(*pair, causal=causal) for pair in lengths))
        if spec.cached:  # vendors send a batch of single rows to another kernel
            yield case(topic, (rule(1, 131, causal=causal), rule(1, 5, causal=causal)))
        if window is not None and window <= MAX_OWN_WINDOW:
            keys = window + 8
            yield case(topic, (replace(rule(4, keys, causal=causal), window=window),))
    if Feature.SPANS in features:
        yield case(f"causal{suffix}, spans", (rule(20, 20, spans=_SPANS), rule(9, 135, spans=[(128, 133)])))
        if windowed:
            yield case(f"causal{suffix}, clamped spans", (rule(20, 20, spans=[(3, 18)], clamp_spans=True),))
    if Feature.DEVICE_FLAGS in features:
        flags = (True, False, False, True)
        yield case(f"mixed causal{suffix}", tuple(rule(9, 20 + 37 * n, causal=flags[n]) for n in range(4)))
