"""The fixed cases: every part of the rule and every option, at lengths where tiles and pages end."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import get_args

import torch

from vllm_attn_plugin.checks.case import Case, Layout
from vllm_attn_plugin.visibility.rule import Visibility

EDGE_LENGTHS = (1, 63, 64, 65, 127, 128, 129)
LONG_LENGTHS = (1000, 4231)


def _images(length: int) -> list[tuple[int, int]]:
    """Two spans that touch, and one that ends the sequence."""
    edges = [(length // 8, length // 4), (length // 4, length // 2), (length - length // 8, length)]
    return [(start, end) for start, end in edges if start < end]


# For each topic, the rule of a prompt of a given length.
RULES: dict[str, Callable[[int], Visibility]] = {
    "causal": lambda n: Visibility(n, n),
    "bidirectional": lambda n: Visibility(n, n, causal=False),
    "window": lambda n: Visibility(n, n, window=40),
    "symmetric window": lambda n: Visibility(n, n, causal=False, window=40),
    "spans": lambda n: Visibility(n, n, spans=_images(n)),
    "clamped spans": lambda n: Visibility(n, n, window=12, spans=_images(n), clamp_spans=True),
    "unclamped spans": lambda n: Visibility(n, n, window=12, spans=_images(n)),
    "prefix": lambda n: Visibility(n, n, window=20, prefix=n // 3),
}

# A prompt, a later chunk and a decode, as in a serving step.
_STEP = (Visibility(70, 70), Visibility(33, 200), Visibility(1, 131))
_WINDOWED_STEP = tuple(replace(rule, window=50) for rule in _STEP)


def _rule_cases() -> Iterator[Case]:
    for topic, rule in RULES.items():
        prompts = tuple(rule(length) for length in EDGE_LENGTHS)
        yield Case(topic, (rule(12),))
        yield Case(topic, prompts)
        yield Case(topic, prompts, layout="packed")
        yield Case(topic, tuple(replace(rule(keys), query_len=rows) for rows, keys in ((5, 129), (130, 400))))
        yield Case(topic, tuple(replace(rule(keys), query_len=1) for keys in (*EDGE_LENGTHS, 1500)))
        for length in LONG_LENGTHS:
            yield Case(topic, (rule(length),), heads=1, kv_heads=1)


def _batch_cases() -> Iterator[Case]:
    layouts: tuple[Layout, ...] = ("paged", "packed")
    for layout in layouts:
        for window in (None, 1, 30):
            flags = zip(_STEP * 2, (True, False, True, False, True, False), strict=True)
            mixed = tuple(replace(rule, causal=causal, window=window) for rule, causal in flags)
            yield Case("mixed causal", mixed, layout=layout)
        crossing = (Visibility(6, 4, causal=False), Visibility(1, 300, causal=False))
        yield Case("cross attention", crossing, layout=layout)
        blind = (Visibility(4, 2), Visibility(3, 0), Visibility(0, 5), Visibility(0, 0), Visibility(140, 3))
        yield Case("blind rows", blind, layout=layout)
        yield Case("blind rows", (Visibility(20, 6, causal=False, window=4),), layout=layout)
        yield Case("blind rows", (Visibility(2, 0),), layout=layout)
    long_chunk = Visibility(520, 600, spans=[(10, 20), (70, 100), (300, 301), (590, 600)])
    yield Case("spans", (Visibility(1, 9), long_chunk), layout="packed")
    yield Case("fp8 cache", (long_chunk, Visibility(3, 0)), fp8=torch.float8_e4m3fn)
    wide = Visibility(90, 100, causal=False, window=8, spans=[(20, 60), (70, 74)], clamp_spans=True)
    yield Case("clamped spans", (wide,))
    yield Case("unclamped spans", (Visibility(100, 100, window=40, spans=[(10, 50), (60, 70)]),))


def _option_cases() -> Iterator[Case]:
    encoder = (Visibility(70, 70, causal=False), Visibility(9, 9, causal=False))
    with_images = (*_STEP, RULES["spans"](65), Visibility(4, 2), Visibility(1, 1500))
    shapes: list[tuple[tuple[Visibility, ...], Layout]] = [
        (_STEP, "paged"),
        (_WINDOWED_STEP, "paged"),
        (with_images, "paged"),
        (encoder, "packed"),
    ]
    for batch, layout in shapes:
        yield Case("soft cap", batch, layout=layout, softcap=2.0)
        yield Case("sinks", batch, layout=layout, sinks=True)
        yield Case("ALiBi", batch, layout=layout, alibi=True)
        yield Case("fp8 cache", batch, layout=layout, fp8=torch.float8_e4m3fn)
    yield Case("fp8 cache", _STEP, fp8=torch.float8_e5m2, layout="interleaved")
    yield Case("soft cap", _WINDOWED_STEP, softcap=5.0, sinks=True, alibi=True)
    for scale in (0.2, 0.0, -0.1):
        yield Case("scale", _STEP, scale=scale)


def _shape_cases() -> Iterator[Case]:
    for head_size in (16, 32, 72, 80, 96, 128, 192, 256, 512):
        yield Case("head sizes", _STEP, head_size=head_size)
        both_ways = (Visibility(65, 65, causal=False), Visibility(5, 5, causal=False))
        yield Case("head sizes", both_ways, head_size=head_size, layout="packed")
    for head_size, value_size in ((192, 128), (64, 40), (32, 128)):
        sizes = Case("value sizes", _STEP, head_size=head_size, value_size=value_size)
        yield sizes
        yield replace(sizes, batch=(*_WINDOWED_STEP, Visibility(1, 1500)), layout="interleaved", sinks=True)
        yield replace(sizes, batch=(RULES["spans"](520), Visibility(9, 9, causal=False)), layout="packed")
    for heads, kv_heads in ((3, 3), (9, 3), (7, 1), (8, 1), (40, 2)):
        yield Case("GQA", (*_STEP[1:], RULES["spans"](20)), heads=heads, kv_heads=kv_heads)
    for block_size in (1, 16, 48, 64, 256):
        yield Case("block sizes", (*_STEP, Visibility(40, 700)), block_size=block_size)
    for layout in get_args(Layout):
        yield Case("strided caches", (*_WINDOWED_STEP, Visibility(40, 700, window=600)), layout=layout)


def _limit_cases() -> Iterator[Case]:
    """A large deployment's limits. They use few shapes of layer, since each may have to be compiled."""
    case = partial(Case, sampled=True)
    for rows in (1, 2):
        for count in (65, 1025):
            yield case("many sequences", tuple(Visibility(rows, 2 + 37 * n % 131) for n in range(count)))
    yield case(
        "many sequences", tuple(Visibility(n % 9 + 1, n % 9 + 1) for n in range(1025)), layout="packed"
    )
    for causal, window in ((True, None), (True, 4096), (False, None)):
        yield case(
            "long prompts", (Visibility(8195, 8195, causal=causal, window=window),), heads=1, kv_heads=1
        )
    yield case("long prompts", (Visibility(8195, 8195, causal=False),), layout="packed", heads=1, kv_heads=1)
    for window in (None, 4096):
        for rows in (1, 4, 70):
            batch = tuple(Visibility(rows, keys, window=window) for keys in (2**12, 2**14 + 1, 2**16 + 3))
            yield case("long contexts", batch)
    for rows in (1, 33):
        yield case("full pages", tuple(Visibility(rows, keys) for keys in (128, 256, 512, 1024)))
        # Past 16 bits, in a cache of about 2 GiB.
        yield case("high block ids", (Visibility(rows, 700),) * 3, heads=1, kv_heads=1, blocks=2**16 + 9)
    loud = partial(case, "large scores", large_scores=True)
    for batch in (_STEP, _WINDOWED_STEP, (Visibility(1, 5), Visibility(1, 5000))):
        yield from (loud(batch), loud(batch, sinks=True), loud(batch, softcap=50.0), loud(batch, scale=1.0))
    yield loud((Visibility(300, 300, causal=False),), layout="packed")


CASES = (*_rule_cases(), *_batch_cases(), *_option_cases(), *_shape_cases())
LIMIT_CASES = tuple(_limit_cases())
