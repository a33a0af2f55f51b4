"""The template instances in the wheel's libraries. A test compares these with its symbols."""

from xpu_standin import RELEASE

DECODE_BUCKETS = (64, 96, 128, 192, 256, 512, 576)

_EVERY_PAGED = "1000 1001 1010 1011 1100 1101 1110 1111"
# By head bucket: the flags paged, causal, local, sink.
PREFILL = {
    64: f"0000 0100 {_EVERY_PAGED}",
    80: "0000",
    96: "0000 1010 1100",
    128: f"0000 0100 {_EVERY_PAGED}",
    192: "0100 1100",
    256: "0000 0100 1010 1100",
    512: "1100",
}

# By packed query heads, head bucket and key tile: the flags local, sink.
DECODE = {
    (8, 64, 16): "00",
    (8, 64, 64): "00 01 10 11",
    (8, 96, 16): "10",
    (8, 96, 64): "00 10",
    (8, 128, 16): "00 10",
    (8, 128, 32): "00",
    (8, 128, 64): "00 01 10",
    (8, 192, 64): "00",
    (8, 256, 32): "10",
    (8, 256, 64): "00 10",
    (8, 512, 32): "00",
    (8, 512, 64): "00",
    (8, 576, 64): "00",
    (16, 64, 16): "00",
    (16, 64, 32): "00",
    (16, 64, 64): "00",
    (16, 128, 16): "00 10",
    (16, 128, 64): "00 10",
    (16, 256, 64): "00",
}

# What the wheels that vLLM 0.30 and 0.31 pin have instead.
_OLDER_PREFILL = {
    "0.1.14.1": {
        64: "0000 0010 0100 1000 1011 1100 1101",
        80: "",
        128: "0000 0100 1000 1010 1100",
        256: "1010 1100",
    },
    "0.1.15.4": {80: ""},
}
_OLDER_DECODE = {
    "0.1.14.1": {
        (8, 64, 64): "00 01 11",
        (8, 96, 64): "00",
        (8, 128, 16): "10",
        (8, 128, 32): "",
        (8, 128, 64): "00 10",
        (8, 192, 16): "00",
        (8, 192, 32): "00",
        (8, 256, 16): "00 10",
        (8, 256, 32): "",
        (8, 512, 32): "",
        (8, 576, 64): "",
        (16, 128, 16): "10",
        (16, 256, 64): "",
    },
    "0.1.15.4": {(8, 64, 64): "00 01 11", (8, 96, 64): "10", (8, 192, 64): "", (16, 256, 64): ""},
}
PREFILL |= _OLDER_PREFILL.get(RELEASE, {})
DECODE |= _OLDER_DECODE.get(RELEASE, {})
PREFILL_BUCKETS = tuple(bucket for bucket in PREFILL if PREFILL[bucket])


def decode_tile(block_size):
    return 64 if block_size % 64 == 0 else 32 if block_size == 32 else 16


def has_prefill(head_size, *flags):
    return _digits(flags) in PREFILL[_bucket(head_size, PREFILL_BUCKETS)].split()


def has_decode(group, head_size, block_size, *flags):
    shape = (8 if group <= 8 else 16, _bucket(head_size, DECODE_BUCKETS), decode_tile(block_size))
    return _digits(flags) in DECODE.get(shape, "").split()


def _bucket(head_size, buckets):
    if head_size > buckets[-1]:
        raise RuntimeError(f"FMHA forward only supports head dimension at most {buckets[-1]}")
    return min(bucket for bucket in buckets if bucket >= head_size)


def _digits(flags):
    return "".join(str(int(flag)) for flag in flags)
