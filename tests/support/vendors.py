"""Proof that a vendor's operator did the work."""

from contextlib import contextmanager


def _attention_calls(kernel):
    """The stand-in's log, and whether an entry is a call of a fused attention operator."""
    if kernel == "ascend":
        from torch_npu import calls

        return calls, lambda call: "attention" in call[0]
    from xpu_standin import CALLS

    return CALLS, lambda call: call.operator == "varlen_fwd" and "not compiled" not in call.kernels


@contextmanager
def fused(kernel):
    """On a vendor's kernel, the block must reach its operator. Enter after start-up, which calls it too."""
    if kernel not in ("ascend", "xpu"):
        yield
        return
    calls, is_attention = _attention_calls(kernel)
    calls.clear()
    yield
    assert any(map(is_attention, calls)), f"the {kernel} operator never ran"
