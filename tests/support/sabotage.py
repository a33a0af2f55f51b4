"""Ways in which a vendor's operator might differ from its contract, for either stand-in."""

# Each fault, and what the self-check should say of it.
FAULTS = {
    "window one key too wide": "row 7 of",
    "ignored mask": "saw keys 0..",
    "top-left alignment": "row 0 of Visibility(query_len=1, key_len=131",
    "inverted polarity": "row 0 of",
    "dropped sinks": "the sinks have no effect",
    "wrong cache write": "its cache write left the wrong key",
}


def sabotage(monkeypatch, kernel, fault):
    module, replacements = {"ascend": _ascend, "xpu": _xpu}[kernel](fault)
    for function, replacement in replacements.items():
        monkeypatch.setattr(module, function, replacement)


def _ascend(fault):
    import torch_npu

    return torch_npu.behaviour, torch_npu.faults.FAULTS[fault]


def _xpu(fault):
    from xpu_standin import attention, cache

    if fault == "wrong cache write":
        return cache, {"place": lambda slots, size: (slots // size, (slots + 1) % size)}
    in_window = attention.in_window
    return attention, {
        "window one key too wide": {"in_window": lambda p, k, left, right: in_window(p, k, left + 1, right)},
        "ignored mask": {"in_window": lambda p, k, left, right: k >= 0},
        "top-left alignment": {"first_position": lambda query_len, key_len: 0},
        "inverted polarity": {"in_window": lambda *arguments: ~in_window(*arguments)},
        "dropped sinks": {"sink_logits": lambda sinks: None},
    }[fault]
