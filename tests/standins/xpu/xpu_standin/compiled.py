"""The template instances in the wheel's libraries. A test compares these with its symbols."""

PREFILL_BUCKETS = (64, 80, 96, 128, 192, 256, 512)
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


def has_prefill(head_size, *flags):
    return _digits(flags) in PREFILL[_bucket(head_size, PREFILL_BUCKETS)].split()


def has_decode(group, head_size, block_size, *flags):
    tile = 64 if block_size % 64 == 0 else 32 if block_size == 32 else 16
    shape = (8 if group <= 8 else 16, _bucket(head_size, DECODE_BUCKETS), tile)
    return _digits(flags) in DECODE.get(shape, "").split()


def _bucket(head_size, buckets):
    if head_size > buckets[-1]:
        raise RuntimeError(f"FMHA forward only supports head dimension at most {buckets[-1]}")
    return min(bucket for bucket in buckets if bucket >= head_size)


def _digits(flags):
    return "".join(str(int(flag)) for flag in flags)
