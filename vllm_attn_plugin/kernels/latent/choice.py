"""An indexer's choice of keys, in torch."""

import torch
from torch.nn.functional import pad

_MOST_SCORES = 2**24


def index_scores(query: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """`[rows, keys]` in float32: over the index heads, the sum of weight * relu(query . key)."""
    return (weights.float()[:, None] @ (query.float() @ keys.float().T).relu_())[:, 0]


def best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """The columns of each row's `count` highest scores, with -1 for one that is -inf or missing."""
    values, columns = scores.topk(min(count, scores.shape[1]))
    return pad(columns.masked_fill(values.isneginf(), -1), (0, count - columns.shape[1]), value=-1).int()


def choose(
    query: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, lengths: torch.Tensor, count: int
) -> torch.Tensor:
    """For rows of one sequence, the best `count` of the first `lengths[row]` keys."""
    step, columns = (
        max(_MOST_SCORES // (query.shape[1] * len(keys)), 1),
        torch.arange(len(keys), device=keys.device),
    )
    pieces = zip(query.split(step), weights.split(step), lengths.split(step), strict=True)
    return torch.cat(
        [
            best(index_scores(rows, shares, keys).masked_fill_(columns >= ends[:, None], -torch.inf), count)
            for rows, shares, ends in pieces
        ]
    )
