"""How the device finds and fetches latent vectors. `C` is a `list_launch.ListConstants`.

A vector's channels are its body, which is always a value, and then its tail, which is one only in V4's packed
format. A `source` is a cache, its stride between pages, a row's list or block table, that list's length, the
most that its length can be, and the cache's number of slots. A slot outside the cache is padding.
"""

import triton
import triton.language as tl


@triton.jit
def source_of(cache, page_stride, slots, entries, lengths, row, most, C: tl.constexpr):
    """A list with no given length ends at its last slot, which spares the tiles of padding after that."""
    if lengths is None:
        length = tl.full([], 0, tl.int32)
        for first in range(0, most, C.scanned):
            keys = first + tl.arange(0, C.scanned)
            ends = tl.where(tl.load(entries + keys, keys < most, -1) >= 0, keys + 1, 0)
            length = tl.maximum(length, tl.max(ends))
    else:
        length = tl.minimum(tl.load(lengths + row).to(tl.int32), most)
    return cache, page_stride, entries, length, most, slots


@triton.jit
def slots_of(source, other, tile, own_tiles, C: tl.constexpr):
    """A tile's slots, or -1. Under a block table they are its blocks."""
    entries, length = source[2], source[3 if C.other_page else 4]
    if C.other_page:
        is_own = tile < own_tiles
        entries, length = entries if is_own else other[2], length if is_own else other[3]
        tile = tile if is_own else tile - own_tiles
    keys = tile * C.keys + tl.arange(0, C.keys)
    if C.paged and C.page % C.keys == 0:
        slots = tl.load(entries + tile // (C.page // C.keys), tile * C.keys < length, -1)
    else:
        slots = tl.load(entries + (keys // C.page if C.paged else keys), keys < length, -1)
    return slots


@triton.jit
def place_of(source, other, slots, tile, own_tiles, C: tl.constexpr):
    """The address of each of a tile's vectors and of its scales, and whether the row sees it."""
    keys = tile * C.keys + tl.arange(0, C.keys)
    if C.paged:
        seen, blocks, within = keys < source[3], slots.to(tl.uint32), keys % C.page
    else:
        count = tl.where(tile < own_tiles, source[5], other[5]) if C.other_page else source[5]
        seen = slots.to(tl.uint32) < count.to(tl.uint32)
        if not C.other_page:
            seen &= keys < source[3]
        blocks, within = slots.to(tl.uint32) // C.page, slots.to(tl.uint32) % C.page
    cache, page_stride, page = source[0], source[1], C.page
    if C.other_page:
        is_own = tile < own_tiles
        cache, page_stride = cache if is_own else other[0], page_stride if is_own else other[1]
        page = tl.where(is_own, C.page, C.other_page)
        blocks = tl.where(is_own, blocks, slots.to(tl.uint32) // C.other_page)
        within = tl.where(is_own, within, slots.to(tl.uint32) % C.other_page)
    pages, within = cache + blocks.to(tl.int64) * page_stride, within.to(tl.int32)
    vectors = pages + within * C.vector_stride
    if C.is_flat:
        vectors = cache + slots.to(tl.uint32).to(tl.int64) * C.vector_stride
    if C.scaled_width:
        vectors = tl.multiple_of(vectors, 16)
    scales = pages + (page * C.vector_stride + within * 8) if C.tail_is_value else vectors + C.body
    return vectors, scales, seen


@triton.jit
def load_bodies(place, first, WIDTH: tl.constexpr, DTYPE: tl.constexpr, C: tl.constexpr):
    """`[keys, WIDTH]` of the bodies, from channel `first`. What is not seen comes as zeros."""
    vectors, scales, seen = place
    channels, wanted = first + tl.arange(0, WIDTH), seen[:, None]
    if C.body % WIDTH:
        wanted &= channels < C.body
    tile = tl.load(vectors[:, None] + channels, wanted, 0 if C.scaled_width else 0.0)
    if C.scaled_width:
        tile = tile.to(tl.float8e4nv, bitcast=True)
    if tile.dtype.primitive_bitwidth == 8:
        tile = tile.to(tl.float16).to(tl.float32)  # NVIDIA's direct conversion is several times slower
    if C.scaled_width:  # it is no less than WIDTH, so each vector has one scale here
        number, words = first // C.scaled_width, scales.to(tl.pointer_type(tl.int32))
        if C.tail_is_value:  # a load of single bytes would not be pipelined
            bits = (tl.load(words + number // 4, seen, 0) >> number % 4 * 8 & 255) << 23
        else:
            bits = tl.load(words + number, seen, 0)
        tile *= bits.to(tl.float32, bitcast=True)[:, None]
    tile = tile.to(DTYPE)
    if C.widens_once:
        # Triton cannot see through this copy. Otherwise it gives a widened tile a layout for each product,
        # and stops pipelining its load.
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, False, 2)
    return tile


@triton.jit
def load_tails(place, DTYPE: tl.constexpr, C: tl.constexpr):
    vectors, channels, wanted = place[0] + C.tail_offset, tl.arange(0, C.tail_width), place[2][:, None]
    if C.scaled_width:
        vectors = vectors.to(tl.pointer_type(tl.bfloat16))
    if C.tail < C.tail_width:
        wanted &= channels < C.tail
    tile = tl.load(vectors[:, None] + channels, wanted, 0.0)
    return (tile if tile.dtype == DTYPE else tile.to(tl.float32)).to(DTYPE)


@triton.jit
def load_query(heads, first, WIDTH: tl.constexpr, SIZE: tl.constexpr, C: tl.constexpr):
    channels = first + tl.arange(0, WIDTH)
    if SIZE % WIDTH:
        tile = tl.load(heads[:, None] + channels, channels[None, :] < SIZE, 0.0)
    else:
        tile = tl.load(heads[:, None] + channels)
    return tile
