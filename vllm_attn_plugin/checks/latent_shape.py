"""The shape of one call of latent attention, and random tensors for it, to time kernels on."""

from dataclasses import dataclass

import torch

from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed, Paged
from vllm_attn_plugin.kernels.latent.formats import CacheFormat, write_vectors

BLOCK, WINDOW = 64, 128


@dataclass(frozen=True)
class LatentShape:
    family: str  # "mla", "sparse" or "v4"
    rows: int
    keys: int  # of a row. In V4 they are groups, beside a window of 128
    heads: int
    sequence_rows: int = 1
    packed: bool = False
    filled: float = 1.0  # the share of a list that is no padding
    context: int = 32768  # the tokens of a sequence, among which its lists are chosen
    dtype: torch.dtype = torch.bfloat16

    @property
    def width(self) -> int:
        return 512 if self.family == "v4" else 576

    def call(self, device: torch.device) -> LatentCall:
        """This draws from the device's random numbers."""
        query = torch.randn(self.rows, self.heads, self.width, device=device, dtype=self.dtype)
        sequences = torch.arange(self.rows, device=device, dtype=torch.int32) // self.sequence_rows
        count, scale = self.rows // self.sequence_rows, self.width**-0.5
        if self.family == "mla":
            table = torch.randperm(count * self.keys // BLOCK, device=device).int().view(count, -1)
            lengths = torch.full_like(sequences, self.keys)
            source = Paged(self._cache(count * self.keys, device), table, lengths, sequences)
            return LatentCall(query, (source,), scale, 512)
        among = self.context // (4 if self.family == "v4" else 1)
        length = int(self.keys * self.filled)
        chosen = (
            torch.rand(self.rows, among, device=device).topk(self.keys).indices + sequences[:, None] * among
        )
        chosen[:, length:] = -1
        far = Listed(self._cache(count * among, device), chosen.int(), torch.full_like(sequences, length))
        if self.family == "sparse":
            return LatentCall(query, (far,), scale, 512)
        starts = torch.arange(self.rows, device=device) + sequences * WINDOW
        recent = (starts[:, None] + torch.arange(WINDOW, device=device)).int()
        near_cache = self._cache(self.rows + (count + 1) * WINDOW, device)
        near = Listed(near_cache, recent, torch.full_like(sequences, WINDOW))
        sinks = torch.randn(self.heads, device=device)
        if self.packed:
            return LatentCall(query, (far, near), scale, 512, sinks)
        # As vLLM hands them over in bfloat16: one buffer, and one list.
        slots = torch.cat([far.slots, near.slots + count * among], 1)
        return LatentCall(query, (Listed(torch.cat([far.cache, near.cache]), slots),), scale, 512, sinks)

    def _cache(self, slots: int, device: torch.device) -> torch.Tensor:
        blocks = -(-slots // BLOCK)
        vectors = torch.randn(blocks, BLOCK, self.width, device=device, dtype=self.dtype)
        if not self.packed:
            return vectors
        form = CacheFormat.PACKED_V4 if self.family == "v4" else CacheFormat.PACKED
        cache = torch.zeros(blocks, BLOCK, form.value, device=device, dtype=torch.uint8)
        write_vectors(cache, torch.arange(blocks * BLOCK, device=device), vectors.flatten(0, 1))
        return cache
