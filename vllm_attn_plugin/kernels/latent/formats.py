"""How a latent cache, `[blocks, block_size, width]`, stores its vectors. A slot numbers a vector."""

from enum import Enum

import torch

from vllm_attn_plugin.kernels.latent.call import slots_of

_FP8, _FP8_LIMIT = torch.float8_e4m3fn, 448.0


class CacheFormat(Enum):
    """Each value is the bytes of one vector. vLLM calls both packed formats `fp8_ds_mla`."""

    PLAIN = 0  # any floating dtype
    PACKED = 656  # 512 e4m3, a float32 scale for each 128 of them, then 64 bfloat16
    # For each vector 448 e4m3 and 64 bfloat16. The page ends with 8 bytes for each: an exponent for each 64.
    PACKED_V4 = 584

    @classmethod
    def of(cls, cache: torch.Tensor) -> "CacheFormat":
        if cache.dtype != torch.uint8:
            return cls.PLAIN
        if cache.shape[2] not in (cls.PACKED.value, cls.PACKED_V4.value):
            raise NotImplementedError(f"A latent cache of {cache.shape[2]} bytes a vector cannot be read.")
        return cls(cache.shape[2])


def read_vectors(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """The vectors in `slots`, in float32. No slot may be negative."""
    place, form = (slots // cache.shape[1], slots % cache.shape[1]), CacheFormat.of(cache)
    if form is CacheFormat.PLAIN:
        return _indexable(cache)[place].view(cache.dtype).float()
    values, scales, rotated = (part[place] for part in _parts(cache))
    scales = scales.view(torch.float32) if form is CacheFormat.PACKED else (scales.float() - 127).exp2()
    scaled = values.view(_FP8).float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]
    return torch.cat([scaled.flatten(-2), rotated.view(torch.bfloat16).float()], -1)


def read_sequence(cache: torch.Tensor, blocks: torch.Tensor, length: int) -> torch.Tensor:
    """The first `length` vectors of the sequence whose row of a block table is `blocks`."""
    positions = torch.arange(length, device=cache.device)
    return read_vectors(cache, slots_of(positions[None], blocks[None], cache.shape[1])[0])


def write_vectors(cache: torch.Tensor, slots: torch.Tensor, vectors: torch.Tensor) -> None:
    """Store `vectors`, without waiting for the device.

    A negative slot marks padding, which stores zeros in slot 0. vLLM gives that block to no request.
    """
    vectors = vectors[: len(slots)].where(slots[:, None] >= 0, 0)
    slots, form = slots.long().clamp(min=0), CacheFormat.of(cache)
    place = (slots // cache.shape[1], slots % cache.shape[1])
    if form is CacheFormat.PLAIN:
        limit = torch.finfo(cache.dtype).max
        _indexable(cache)[place] = _indexable(
            (vectors.clamp(-limit, limit) if cache.element_size() == 1 else vectors).to(cache.dtype)
        )
        return
    groups = vectors[:, :-64].float().unflatten(1, (-1, 128 if form is CacheFormat.PACKED else 64))
    scales = groups.abs().amax(2).clamp(min=1e-4) / _FP8_LIMIT
    if form is CacheFormat.PACKED_V4:
        scales = scales.log2().ceil().exp2()
    stored = (
        (groups / scales[..., None]).to(_FP8).flatten(1),
        scales if form is CacheFormat.PACKED else (scales.log2().round() + 127).to(torch.uint8),
        vectors[:, -64:].bfloat16().contiguous(),
    )
    for part, rows in zip(_parts(cache), stored, strict=True):
        part[place] = rows.view(torch.uint8)


def _parts(cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Views of a packed cache's bytes: its e4m3 values, their scales, and its rotated channels."""
    if CacheFormat.of(cache) is CacheFormat.PACKED:
        return cache.split([512, 16, 128], 2)
    size, pages = cache.shape[1], cache.flatten(1)
    vectors, scales = (part.unflatten(1, (size, -1)) for part in pages.split([size * 576, size * 8], 1))
    return vectors[..., :448], scales[..., :7], vectors[..., 448:]


def _indexable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
