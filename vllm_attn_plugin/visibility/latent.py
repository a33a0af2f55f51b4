"""The rule of latent attention, and its reference.

Every head of a row attends to one list of cached vectors, each of which is both key and value.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class LatentRule:
    """Which vectors make a row's list. The default is MLA: the tokens up to the row's own."""

    top_k: int | None = (
        None  # an indexer chooses this many: of the groups if there are any, else of the tokens
    )
    ratio: int = 0  # each run of this many tokens is also cached as one vector, a group. 0 for no groups
    shares_list: bool = False  # the choice is that of an earlier layer's indexer

    def tokens(
        self, position: int, window: int | None = None, chosen: Collection[int] = ()
    ) -> Collection[int]:
        """The positions that a row sees. An image makes no difference."""
        within = range(max(position + 1 - window, 0) if window else 0, position + 1)
        return [each for each in chosen if each in within] if self.top_k and not self.ratio else within

    def groups(self, position: int, chosen: Collection[int] = ()) -> Collection[int]:
        """The groups that a row sees. It can see a group from that group's last token on."""
        complete = range((position + 1) // self.ratio if self.ratio else 0)
        return [each for each in chosen if each in complete] if self.top_k else complete

    def __str__(self) -> str:
        best = f"the best {self.top_k}" if self.top_k else "all"
        parts = [
            "latent",
            *[f"{best} groups of {self.ratio}" if self.ratio else f"{best} keys"] * (self != MLA),
        ]
        return ", ".join(parts) + " (a shared list)" * self.shares_list


MLA = LatentRule()


def latent_reference(
    query: torch.Tensor,
    vectors: torch.Tensor,
    scale: float,
    value_size: int,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """One row's `[heads, value_size]` in float64, given its list. It shares no code with any kernel."""
    query, vectors = query.cpu().double(), vectors.cpu().double()
    scores = query @ vectors.T * scale
    sink = torch.full((len(query),), -torch.inf) if sinks is None else sinks.cpu()
    log_total = torch.cat([scores, sink.double()[:, None]], 1).logsumexp(1, keepdim=True)
    return (scores - log_total).exp() @ vectors[:, :value_size]
