"""Conformance cases of latent attention, on random vectors in shuffled slots."""

from dataclasses import dataclass

import torch

from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed, Paged, slots_of
from vllm_attn_plugin.kernels.latent.formats import CacheFormat, read_vectors, write_vectors
from vllm_attn_plugin.kernels.latent.kernels import LatentKernel
from vllm_attn_plugin.visibility.latent import MLA, LatentRule, latent_reference

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class LatentCase:
    name: str
    positions: tuple[int, ...]  # of the rows, in one sequence
    rule: LatentRule = MLA
    window: int | None = None
    heads: int = 16
    width: int = 576
    value_size: int = 512
    sinks: bool = False
    form: CacheFormat = CacheFormat.PLAIN
    fp8: bool = False  # a plain cache's dtype
    block_size: int = 64
    gain: float = 2.0  # the standard deviation of scores
    first_byte: int = 0  # the pages begin beyond this offset in their cache

    def fault(self, attend: LatentKernel, dtype: torch.dtype, device: torch.device) -> str | None:
        excess = self.error(attend, dtype, device)
        return None if excess < 1 else f"its error is {excess:.3g} times what is allowed"

    def error(self, attend: LatentKernel, dtype: torch.dtype, device: torch.device) -> float:
        """The largest distance from the reference, as a multiple of what `dtype` allows."""
        random, last = torch.Generator().manual_seed(0), max(self.positions)
        query = torch.randn(len(self.positions), self.heads, self.width, generator=random).to(device, dtype)
        sinks = torch.randn(self.heads, generator=random).to(device) * 3 if self.sinks else None
        among = (last + 1) // (self.rule.ratio or 1)
        chosen = [torch.randperm(among, generator=random)[: self.rule.top_k or 0].tolist() for _ in query]
        pairs = list(zip(self.positions, chosen, strict=True))
        lists = [[list(self.rule.tokens(row, self.window, own)) for row, own in pairs]]
        lists += [[list(self.rule.groups(row, own)) for row, own in pairs]] * bool(self.rule.ratio)
        sources, seen = [], []
        for number, keys in enumerate(lists):
            cache, table, vectors = self._cache(last + 1, self.block_size >> number, dtype, device, random)
            sources.append(self._source(cache, table, keys))
            seen.append([vectors[each] for each in keys])
        cache_scale, scale = 0.5 if self.fp8 else 1.0, self.gain * self.width**-0.5
        out = attend(LatentCall(query, tuple(sources), scale, self.value_size, sinks, cache_scale))  # type: ignore[arg-type]
        expected = [
            latent_reference(row, torch.cat(parts) * cache_scale, scale, self.value_size, sinks)
            for row, *parts in zip(query, *seen, strict=True)
        ]
        gap = (out.cpu().double() - torch.stack(expected)).abs().nan_to_num(torch.inf).max()
        return float(gap) / TOLERANCES[dtype] / (self.gain / 2 if dtype == torch.float32 else 1)

    def _cache(
        self, count: int, size: int, dtype: torch.dtype, device: torch.device, random: torch.Generator
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A cache with padded pages and NaN in unused slots, its block table, and its vectors."""
        stored = torch.uint8 if self.form.value else torch.float8_e4m3fn if self.fp8 else dtype
        width, used = self.form.value or self.width, -(-count // size)
        page = -(-size * width // 64) * 64 + 64
        first = self.first_byte // (page * stored.itemsize) + 1
        pages = torch.empty(first + used, page, dtype=stored, device=device)
        pages[:1].view(torch.uint8).fill_(255), pages[first:].view(torch.uint8).fill_(255)
        cache = pages[:, : size * width].unflatten(1, (size, width))
        table = (first + torch.randperm(used, generator=random)).int()[None].to(device)
        slots = slots_of(torch.arange(count, device=device)[None], table, size)[0]
        write_vectors(cache, slots, torch.randn(count, self.width, generator=random).to(device))
        return cache, table, read_vectors(cache, slots).cpu()

    def _source(self, cache: torch.Tensor, table: torch.Tensor, lists: list[list[int]]) -> Paged | Listed:
        lengths = torch.tensor(list(map(len, lists)), dtype=torch.int32, device=cache.device)
        if self.rule == MLA and not self.window:
            return Paged(cache, table, lengths, torch.zeros_like(lengths))
        # Padding comes first and last. Beyond a list's length lies a real position, which must not be seen.
        most = int(lengths.max())
        padded = torch.tensor([[-1, *each, -1, *[0] * (most + 1 - len(each))] for each in lists])
        slots = slots_of(padded.to(cache.device), table.expand(len(lists), -1), cache.shape[1])
        return Listed(cache, slots, lengths + 2)


_SPARSE, _GROUPS = LatentRule(top_k=150), LatentRule(top_k=70, ratio=4)
_V4 = {"window": 128, "width": 512, "sinks": True}
LATENT_CASES = (
    LatentCase("a range", (0, 1, 63, 64, 65, 200)),
    LatentCase("one long range", (1100,), block_size=16, heads=20),
    LatentCase("a range of many heads", (5, 130, 300), heads=128, block_size=128),
    LatentCase("narrow vectors", (3, 70), heads=3, width=56, value_size=40, block_size=48),
    LatentCase("an fp8 range", (9, 150), fp8=True),
    LatentCase("a packed range", (9, 150), form=CacheFormat.PACKED),
    LatentCase("a list", (0, 100, 700), _SPARSE),
    LatentCase("one list", (700,), _SPARSE, heads=64),
    LatentCase("many lists", tuple(range(200, 340)), LatentRule(top_k=20), heads=32),
    LatentCase("a packed list", (0, 700), _SPARSE, form=CacheFormat.PACKED),
    LatentCase("a window and a sink", (0, 127, 128, 1900), **_V4),  # type: ignore[arg-type]
    LatentCase("chosen groups", (2, 3, 900), _GROUPS, **_V4),  # type: ignore[arg-type]
    LatentCase("all groups", (126, 127, 600), LatentRule(ratio=128), **_V4),  # type: ignore[arg-type]
    LatentCase("packed groups", (2, 900), _GROUPS, heads=64, form=CacheFormat.PACKED_V4, **_V4),  # type: ignore[arg-type]
    LatentCase("huge scores", (0, 1, 700), _SPARSE, heads=64, gain=60),
    LatentCase("a list past 4 GiB", (700,), _SPARSE, first_byte=2**32),
    LatentCase("a range past 4 GiB", (200,), first_byte=2**32),
)
