"""Ways in which a real operator might differ from its contract, as replacements in `behaviour`."""

import torch

from .behaviour import band, store


def _wider_band(sparse_mode, mask, pre_tokens, next_tokens):
    return band(sparse_mode, mask, pre_tokens + 1, next_tokens)


FAULTS = {
    "window one key too wide": {"band": _wider_band},
    "ignored mask": {"band": lambda *arguments: None},
    "top-left alignment": {"diagonal": lambda query_len, key_len: 0},
    "inverted polarity": {"hides": lambda mask_entries: mask_entries == 0},
    # Sinks reach one operator as an argument, and the other's result through its log-sum-exp.
    "dropped sinks": {
        "sink_logits": lambda sinks: None,
        "log_sum_exp": lambda row_max, row_sum: torch.full_like(row_max, torch.inf),
    },
    "dropped bias": {"biased": lambda scores, bias: scores},
    "dropped soft cap": {"capped": lambda scores, softcap: scores},
    "wrong cache write": {"store": lambda rows, cache, slots: store(rows.roll(1, 0), cache, slots)},
    "padding written to the last slot": {
        "store": lambda rows, cache, slots: store(rows, cache, slots % (cache.shape[0] * cache.shape[1]))
    },
}
