from dataclasses import FrozenInstanceError

import numpy as np
import pytest

from vllm_attn_plugin import Visibility


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *(
            ("spans", spans)
            for spans in ([(1, 4), (3, 5)], [(4, 2)], [(2, 2)], [(-1, 2)], [(6, 9)], (1, 2), [(1.5, 3)])
        ),
        *(("window", window) for window in (0, -1, 2.0, True)),
        *(("query_len", length) for length in (-1, "8", 2**29 + 1)),
        ("key_len", -1),
        ("prefix", -1),
        ("causal", "yes"),
        ("clamp_spans", None),
    ],
)
def test_a_bad_argument_is_named(argument, value):
    with pytest.raises(ValueError, match=f"^{argument} "):
        Visibility(**{"query_len": 8, "key_len": 8} | {argument: value})


def test_equal_rules_are_one_frozen_value():
    rule = Visibility(np.int64(8), 8, spans=[[5, 8], [1, 5]])
    assert {rule} == {Visibility(8, 8, spans=((1, 5), (5, 8)))}
    with pytest.raises(FrozenInstanceError):
        rule.window = 2
