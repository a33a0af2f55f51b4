"""Inputs of any length whose right result is cheap to work out.

Every row and key is one word of a small vocabulary. So the device makes the tensors by indexing, and a
row's result depends only on how often it sees each word.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import atanh, ceil, log2
from typing import NamedTuple

import torch

from vllm_attn_plugin.kernels.cache import quantise
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.visibility.batch import HostBatch, ranges
from vllm_attn_plugin.visibility.reference import dense_mask
from vllm_attn_plugin.visibility.rule import Visibility

WORDS = 61
# Large enough that a mean over many keys stays a normal float16.
MARK = 64.0
# exp overflows float32 at 89.
LARGE_SCORE = 100.0


class Rows(NamedTuple):
    """Some rows of one sequence."""

    rule: Visibility
    sequence: int
    own: torch.Tensor  # the rows' indices within the sequence
    packed: torch.Tensor  # their indices within the batch
    keys: slice  # where the sequence's keys lie among the packed keys
    visible: torch.Tensor  # [rows, key_len]

    @classmethod
    def split(cls, rules: Sequence[Visibility], packed: torch.Tensor) -> list["Rows"]:
        """Group the batch's rows `packed`, which must be in ascending order, by sequence."""
        batch, parts = HostBatch.of(rules), []
        cuts = torch.searchsorted(packed, torch.from_numpy(batch.query_starts[1:-1]))
        for index, (rule, part) in enumerate(zip(rules, packed.tensor_split(cuts), strict=True)):
            if len(part):
                own, keys = part - batch.query_starts[index], slice(*batch.key_starts[index : index + 2])
                parts.append(cls(rule, index, own, part, keys, dense_mask(rule, rows=own)))
        return parts

    @property
    def distances(self) -> torch.Tensor:
        positions = self.own + self.rule.key_len - self.rule.query_len
        return (positions[:, None] - torch.arange(self.rule.key_len)).abs()


@dataclass(frozen=True, eq=False)
class Sample:
    layer: LayerShape
    # The vocabulary, each `[words, heads, size]` in the layer's dtype, on the CPU.
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    row_words: torch.Tensor
    key_words: torch.Tensor

    @classmethod
    def marks(cls, batch: HostBatch, layer: LayerShape, scoring: Scoring) -> "Sample":
        """Equal scores, and values that each mark one column, with a random sign.

        A column's marks mostly cancel, so one key more or less shows even among thousands, in bfloat16.
        """
        columns = min(layer.value_size, 128)
        marks = MARK * torch.eye(columns, layer.value_size)
        value = torch.stack(
            [torch.cat([marks, -marks]).roll(head, 1) for head in range(layer.num_kv_heads)], 1
        )
        positions = torch.from_numpy(ranges(0 * batch.key_lens, batch.key_lens))
        words = positions % columns + columns * torch.randint(2, positions.shape, generator=_random())
        query = torch.zeros(1, layer.num_heads, layer.head_size)
        key = torch.zeros(len(value), layer.num_kv_heads, layer.head_size)
        return cls._of(batch, layer, scoring, (query, key, value), words)

    @classmethod
    def noise(cls, batch: HostBatch, layer: LayerShape, scoring: Scoring) -> "Sample":
        """Scores with a spread of 2, so that a few words dominate each row."""
        random = _random()
        query = torch.randn(WORDS, layer.num_heads, layer.head_size, generator=random)
        query *= 2 / (abs(scoring.scale or 1) * layer.head_size**0.5)
        key, value = (
            torch.randn(WORDS, layer.num_kv_heads, size, generator=random)
            for size in (layer.head_size, layer.value_size)
        )
        words = torch.randint(WORDS, (int(batch.key_starts[-1]),), generator=random)
        return cls._of(batch, layer, scoring, (query, key, value), words)

    @classmethod
    def large_scores(cls, batch: HostBatch, layer: LayerShape, scoring: Scoring) -> "Sample":
        """Scores on four levels, far apart. Equal scores round alike, so a right kernel stays exact."""
        random, cap = _random(), scoring.softcap or 0.0
        unit = abs(scoring.scale or 1) * layer.head_size
        height = 2.0 ** ceil(log2(max(LARGE_SCORE, 4 * cap) / unit))
        levels = torch.zeros(WORDS)
        # Once capped, the second level lies 2 below the first, which shows the size of the cap.
        levels[:2], levels[2:5] = 1, cap * atanh(1 - 2 / cap) / (height * unit) if cap > 4 else 0.5
        levels[-1] = -1
        query = torch.full((1, layer.num_heads, layer.head_size), height)
        key = levels[:, None, None].expand(-1, layer.num_kv_heads, layer.head_size)
        value = torch.randn(WORDS, layer.num_kv_heads, layer.value_size, generator=random)
        words = torch.randint(WORDS, (int(batch.key_starts[-1]),), generator=random)
        words[batch.key_starts[:-1][batch.key_lens > 0]] = WORDS - 1  # a first row's weights all underflow
        return cls._of(batch, layer, scoring, (query, key, value), words)

    @classmethod
    def _of(
        cls,
        batch: HostBatch,
        layer: LayerShape,
        scoring: Scoring,
        vocabulary: tuple[torch.Tensor, ...],
        key_words: torch.Tensor,
    ) -> "Sample":
        """A sample whose vocabulary is rounded as the cache would round it, so that storing loses nothing.

        The query is rounded too, since some backends quantise it.
        """
        query, key, value = (
            (quantise(words, layer.kv_dtype, scale).float() * scale).to(layer.dtype)
            for words, scale in zip(vocabulary, (1.0, scoring.k_scale, scoring.v_scale), strict=True)
        )
        row_words = torch.randint(len(query), (batch.num_rows,), generator=_random(1))
        return cls(layer, query, key, value, row_words, key_words)

    def tensors(self) -> tuple[torch.Tensor, ...]:
        """The packed query, keys and values, on the layer's device."""
        device = self.layer.device
        pairs = ((self.query, self.row_words), (self.key, self.key_words), (self.value, self.key_words))
        return tuple(vocabulary.to(device).index_select(0, words.to(device)) for vocabulary, words in pairs)

    def expected(self, parts: list[Rows], scoring: Scoring) -> tuple[torch.Tensor, torch.Tensor]:
        """These rows' results, and the weight that a key with a row's top score has in each."""
        layer = self.layer
        slopes = None if scoring.alibi_slopes is None else scoring.alibi_slopes.cpu().double()
        counts = torch.cat([self._counts(part, slopes) for part in parts], 1)
        query = self.query.double().transpose(0, 1).unflatten(0, (layer.num_kv_heads, -1))
        scores = (query @ self.key.double().permute(1, 2, 0)[:, None]).flatten(0, 1) * scoring.scale
        if scoring.softcap is not None:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        scores = scores[:, self.row_words[torch.cat([part.packed for part in parts])]]
        scores.masked_fill_(counts == 0, -torch.inf)
        peak = scores.amax(-1, keepdim=True).nan_to_num(neginf=0)
        weights = scores.sub_(peak).exp_().mul_(counts)
        total = weights.sum(-1, keepdim=True)
        if scoring.sinks is not None:
            total = total + (scoring.sinks.cpu().double()[:, None, None] - peak).exp()
        share = torch.where(total > 0, 1 / total, 0)
        # float32 is ample for a mean of so few words, and this product is the check's costliest step.
        weights = weights.mul_(share).float().view(layer.num_kv_heads, -1, len(self.value))
        means = weights @ self.value.float().transpose(0, 1)
        return means.view(*share.shape[:2], -1).transpose(0, 1), share.transpose(0, 1)

    def _counts(self, part: Rows, slopes: torch.Tensor | None) -> torch.Tensor:
        """How often each row sees each word: `[1 or heads, rows, words]`. ALiBi discounts far keys."""
        seen = part.visible[None].double()
        if slopes is not None:
            seen = seen * (-slopes[:, None, None] * part.distances).exp()
        counts = seen.new_zeros(*seen.shape[:2], len(self.key))
        return counts.scatter_add_(2, self.key_words[part.keys].expand_as(seen), seen)


def _random(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
