"""Where a program's rows lie. They are (token, query head) pairs that share one KV head.

`place` is `(tile, kv_head, start, query_len)`: a tile of a sequence, and where that lies in the batch.
`tensor` is the address of the query or the output, then its three strides.
"""

import triton
import triton.language as tl


@triton.jit
def tokens_and_heads(rows, place, C: tl.constexpr):
    """Each row's token and head. Rows beyond the sequence's last repeat its last token."""
    tile, kv_head, _, query_len = place
    pairs = tile * C.rows + rows
    return tl.minimum(pairs // C.group, query_len - 1), kv_head * C.group + pairs % C.group


@triton.jit
def live_rows(place, C: tl.constexpr):
    tile, _, _, query_len = place
    return tl.minimum(query_len * C.group - tile * C.rows, C.rows)


@triton.jit
def elements(tensor, rows, dims, place, SIZE: tl.constexpr, C: tl.constexpr):
    """Pointers to `dims` of the tile's `rows`, and which of them exist."""
    address, token_stride, head_stride, dim_stride = tensor
    tokens, heads = tokens_and_heads(rows, place, C)
    offsets = (place[2] + tokens).to(tl.int64) * token_stride + heads.to(tl.int64) * head_stride
    exists = (rows < live_rows(place, C))[:, None] & (dims < SIZE)[None, :]
    return address + (offsets[:, None] + dims[None, :] * dim_stride), exists


@triton.jit
def load_query(query, place, C: tl.constexpr):
    parts = ()
    for part in tl.static_range(tl.constexpr(C.k.parts)):
        dims = C.k.starts[part] + tl.arange(0, C.k.widths[part])
        pointers, exists = elements(query, tl.arange(0, C.rows), dims, place, C.k.size, C)
        parts += (tl.load(pointers, mask=exists, other=0.0),)
    return parts


@triton.jit
def store_result(out, result, rows, dims, place, C: tl.constexpr):
    pointers, exists = elements(out, rows, dims, place, C.v.size, C)
    tl.store(pointers, result.to(pointers.dtype.element_ty), mask=exists)
