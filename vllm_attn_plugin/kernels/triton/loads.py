"""How the device fetches a tile of keys or values, as a tuple of the parts that `constants.Head` names.

`cache` is a KV head's address, then its strides between pages and between keys.
"""

import triton
import triton.language as tl


@triton.jit
def pages_of(table, first_key, key_end, C: tl.constexpr):
    """The page of a tile of keys, or of each key where a tile can cross pages."""
    first_key = _unsigned(first_key)
    if C.page == 0:
        pages = tl.full([], 0, tl.int32)
    elif C.page % C.keys == 0:
        pages = tl.load(table + first_key // C.page, mask=first_key < key_end, other=0)
    else:
        columns = first_key + _unsigned(tl.arange(0, C.keys))
        pages = tl.load(table + columns // C.page, mask=columns < key_end, other=0)
    return pages


@triton.jit
def load_tile(cache, pages, first_key, key_end, wanted, H: tl.constexpr, C: tl.constexpr):
    """Load one tile of keys or values.

    Keys that are not `wanted` come as zeros. None wants all, and no wanted key is beyond `key_end`.
    """
    address, page_stride, stride = cache
    if C.page != 0:  # a compile-time stride saves registers
        stride = H.stride
    slots = tl.arange(0, C.keys)
    if C.page == 0:
        address += _product(first_key, stride)
    elif C.page % C.keys == 0:
        address += _product(pages, page_stride) + _product(_unsigned(first_key) % C.page, stride)
    else:
        address += _product(pages, page_stride)[:, None]
        slots = (slots if C.keys % C.page == 0 else first_key + slots) % C.page

    parts = ()
    if C.descriptors:
        count = C.keys if wanted is None else tl.minimum(key_end - first_key, C.keys)
        descriptor = tl.make_tensor_descriptor(address, [count, H.size], [stride, 1], [C.keys, H.widths[0]])
        for part in tl.static_range(tl.constexpr(H.parts)):
            tile = descriptor.load([0, H.starts[part]])
            parts += (tile if wanted is None else tl.where(wanted[:, None], tile, tl.zeros_like(tile)),)
    else:
        for part in tl.static_range(tl.constexpr(H.parts)):
            parts += (_gather(address, slots, stride, wanted, part, H, C),)
    return parts


@triton.jit
def load_mapped(tensor_map, page, slot, head, H: tl.constexpr, C: tl.constexpr):
    """A whole tile, through a tensor map of `[pages, slots, heads, size]`. Its padding comes as zeros."""
    parts = ()
    for part in tl.static_range(tl.constexpr(H.parts)):
        tile = tensor_map.load([page.to(tl.int32), slot.to(tl.int32), head.to(tl.int32), H.starts[part]])
        parts += (tile.reshape(C.keys, H.widths[part]),)
    return parts


@triton.jit
def _gather(address, slots, stride, wanted, PART: tl.constexpr, H: tl.constexpr, C: tl.constexpr):
    dims = H.starts[PART] + tl.arange(0, H.widths[PART])[None, :]
    if C.wide_offsets:
        slots, dims = slots.to(tl.int64), dims.to(tl.int64)
    pointers = address + (slots[:, None] * stride + dims * H.dim_stride)
    if wanted is not None:
        tile = tl.load(pointers, mask=wanted[:, None] & (dims < H.size), other=0.0)
    elif H.size < H.starts[PART] + H.widths[PART]:
        tile = tl.load(pointers, mask=dims < H.size, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _unsigned(number):
    """A number that is never negative. Saying so spares the instructions that handle a sign."""
    number = number + tl.full([], 0, tl.int32)
    return number.to(tl.uint32) if number.dtype == tl.int32 else number


@triton.jit
def _product(index, stride):
    return _unsigned(index).to(tl.int64) * _unsigned(stride).to(tl.int64)
