"""Hypothesis strategies for the rule."""

from itertools import pairwise

from hypothesis import strategies as st

from vllm_attn_plugin import Visibility


@st.composite
def rules(draw, longest=40):
    key_len = draw(st.integers(0, longest))
    query_len = draw(st.one_of(st.just(key_len), st.just(1), st.integers(0, key_len + 8)))
    edges = sorted(draw(st.sets(st.integers(0, key_len), max_size=6)))
    spans = [span for span in pairwise(edges) if draw(st.booleans())]
    return Visibility(
        query_len,
        key_len,
        causal=draw(st.booleans()),
        window=draw(st.none() | st.integers(1, longest // 2)),
        spans=spans,
        clamp_spans=draw(st.booleans()),
        prefix=draw(st.just(0) | st.integers(0, longest)),
    )


def batches(longest=40):
    return st.lists(rules(longest), min_size=1, max_size=4).map(tuple)
