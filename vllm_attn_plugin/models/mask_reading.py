"""Finds the `MaskRule` behind one of transformers' mask functions, which are predicates on positions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_attn_plugin.models.spec import Direction, MaskRule

Predicate = Callable[..., torch.Tensor]  # takes the indices of a batch, head, row and key
TOKEN_TYPES = (0, 0, 0, 0, 1, 1, 1, 1)


class UnknownMaskError(ValueError):
    """A mask that no `MaskRule` states."""


@dataclass(frozen=True, eq=False)
class MaskValues:
    """A mask that a model made by hand.

    It is known for one short sequence, which shows only its direction.
    """

    seen: torch.Tensor  # `[rows, keys]`, or one row for all

    def __call__(self, batch: Any, head: Any, row: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return self.seen[row % len(self.seen), key]

    def rule(self) -> MaskRule:
        if self.seen.all():
            return MaskRule(Direction.BIDIRECTIONAL)
        if len(self.seen) > 1 and torch.equal(self.seen, torch.ones_like(self.seen).tril()):
            return MaskRule(Direction.CAUSAL)
        raise UnknownMaskError("it makes a mask by hand that is neither causal nor bidirectional")


def text_rule(predicate: Predicate, length: int) -> MaskRule:
    """The rule that `predicate` applies to text, inferred from a few rows of `length` tokens."""
    if isinstance(predicate, MaskValues):
        return predicate.rule()
    with _Continued(like=0):
        return _text_rule(predicate, length)


def hides_first_key(predicate: Predicate, row: int) -> bool:
    with _Continued(like=0):
        return not _sees(predicate, torch.tensor(row), torch.tensor(0))


def _text_rule(predicate: Predicate, length: int) -> MaskRule:
    first, last = _reach(predicate, 0, length), _reach(predicate, length - 1, length)
    direction = Direction.BIDIRECTIONAL if first[1] > 0 else Direction.CAUSAL
    if last[0] == 0:
        rules = [MaskRule(direction)]
    else:
        # The first chunk ends where a row no longer sees the first key.
        chunk = int(_sees(predicate, torch.arange(length), torch.tensor(0)).sum())
        rules = [MaskRule(direction, window=length - last[0]), MaskRule(direction, chunk=chunk)]
    edge = rules[0].window or 1
    rows = {0, 1, edge - 1, edge, length // 2, length - 2, length - 1}
    seen = {row: _reach(predicate, row, length) for row in rows}
    for rule in rules:
        if all(reach == _expected_reach(rule, row, length) for row, reach in seen.items()):
            return rule
    raise UnknownMaskError(f"row {length // 2} sees keys {seen[length // 2]}, and row {length - 1} {last}")


def marked_see_ahead(predicate: Predicate) -> bool:
    """Whether the tokens of type 1 in `TOKEN_TYPES` see later ones."""
    marked = TOKEN_TYPES.index(1)
    return bool(_sees(predicate, torch.tensor(marked), torch.tensor(marked + 1)))


def with_token_types(rule: MaskRule, predicate: Predicate, has_images: bool) -> MaskRule:
    """`rule`, plus any spans or bidirectional prompt that `predicate` gives a sequence of `TOKEN_TYPES`."""
    marked, plain = TOKEN_TYPES.index(1), 0

    def sees(row: int, key: int) -> bool:
        with _Continued(like=key):
            return bool(_sees(predicate, torch.tensor(row), torch.tensor(key)))

    start = marked if sees(marked, marked + 1) else plain
    if not sees(start, start + 1) or (start == marked and sees(plain, plain + 1)):
        return rule  # the types make no difference
    clamps = rule.window is not None and not sees(len(TOKEN_TYPES) + rule.window + start, start)
    rule = replace(rule, direction=Direction.CAUSAL, clamp_spans=clamps)
    # Type 1 marks an image, or the prompt, or the answer that follows the prompt.
    return (
        replace(rule, spans=True)
        if has_images and start == marked
        else replace(rule, bidirectional_prompt=True)
    )


class _Continued(TorchFunctionMode):
    """Lets a predicate look up tokens beyond the short sequence that ran: each reads as token `like`."""

    def __init__(self, like: int) -> None:
        super().__init__()
        self.like = like

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            table, (*others, tokens) = args
            if isinstance(tokens, torch.Tensor) and tokens.dtype != torch.bool:
                args = (table, (*others, torch.where(tokens < table.shape[-1], tokens, self.like)))
        return function(*args, **kwargs or {})


def _sees(predicate: Predicate, rows: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    zero = torch.tensor(0)
    return predicate(zero, zero, rows, keys).expand(torch.broadcast_shapes(rows.shape, keys.shape))


def _reach(predicate: Predicate, row: int, length: int) -> tuple[int, int]:
    seen = _sees(predicate, torch.tensor(row), torch.arange(length)).nonzero()
    if len(seen) == 0 or len(seen) != seen[-1] - seen[0] + 1:
        raise UnknownMaskError(f"the keys that row {row} sees are not one run")
    return int(seen[0]), int(seen[-1])


def _expected_reach(rule: MaskRule, row: int, length: int) -> tuple[int, int]:
    first, last = 0, row if rule.direction is Direction.CAUSAL else length - 1
    if rule.window:
        first, last = max(row - rule.window + 1, 0), min(last, row + rule.window - 1)
    if rule.chunk:
        first = row - row % rule.chunk
    return first, last
