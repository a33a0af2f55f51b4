"""One call of a reference block, repeated on recorded rows: on all, or on a sample of a long sequence."""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shutil import disk_usage
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers.models.llama.modeling_llama import eager_attention_forward as usual_attention

from vllm_attn_plugin.blocks.indexing import Choices, Indexing
from vllm_attn_plugin.blocks.record import RecordedBlock, RowFile
from vllm_attn_plugin.blocks.rounding import Rounding
from vllm_attn_plugin.models.positions.response import replacing_forward

CHUNK_ROWS = 1021  # a prime, so that no other dimension is mistaken for it
MOST_VALUES = 2**27  # in one tensor of scores or keys
_HIDDEN = torch.finfo(torch.float32).min


class NotComparableError(Exception):
    """The reference cannot be run on what was recorded. That says nothing of whether the engine is right."""


class _AttendedError(BaseException):
    """Carries a block's queries, keys and values out of it."""


@dataclass(frozen=True)
class LongMask:
    """Stands for a mask that is too large to compute. It is attached to a tensor that has no values."""

    predicate: Callable[..., torch.Tensor]

    def of(self, rows: torch.Tensor, keys: int) -> torch.Tensor:
        zero = torch.tensor(0)
        seen = self.predicate(zero, zero, rows[:, None], torch.arange(keys)).expand(len(rows), keys)
        return torch.where(seen, 0.0, _HIDDEN)[None, None]


class BlockCall:
    """`attend` must stand in for the attention function while a method runs."""

    def __init__(
        self,
        block: Any,
        forward: Any,
        args: tuple,
        kwargs: dict[str, Any],
        recorded: RecordedBlock,
        choices: Choices,
    ) -> None:
        self.block, self.forward, self.recorded, self.choices = block, forward, recorded, choices
        self.arguments: dict[int | str, Any] = dict(enumerate(args)) | kwargs
        floating = (
            place
            for place, each in self.arguments.items()
            if torch.is_tensor(each) and each.is_floating_point()
        )
        self.place = "hidden_states" if "hidden_states" in kwargs else next(floating)
        self.shape = self.arguments[self.place].shape
        self.count, held = self.shape[:-1].numel(), recorded.files["input"]
        if held.width != self.shape[-1] or (
            held.count < self.count if recorded.is_text else held.count != self.count
        ):
            raise NotComparableError(
                f"it was given {held.count} rows of {held.width}, and its reference {list(self.shape)}"
            )
        self.attend: Callable[..., Any] = own_attention
        self.has_attended = False  # through the attention function, where a cache's rounding is applied
        self.result: Any = None

    def whole(self, rounding: Rounding) -> torch.Tensor:
        """All rows of the output."""

        def attend(
            eager: Any, module: Any, query: Any, key: Any, value: Any, *args: Any, **options: Any
        ) -> tuple:
            self.has_attended = True
            return own_attention(eager, module, *rounding.of_attention(query, key, value), *args, **options)

        self.attend = attend
        with Indexing(self.block, rounding, self.choices).whole():
            return self._output(self._call(torch.arange(self.count), rounding))

    def sampled(self, rows: torch.Tensor, rounding: Rounding) -> torch.Tensor:
        """These rows of the output.

        Keys are made a chunk at a time, and attended to a few heads at a time.
        """
        indexing = Indexing(self.block, rounding, self.choices)
        with TemporaryDirectory(dir=self.recorded.files["input"].path.parent) as folder:
            with indexing.gathering_keys():
                heads = self._keys_and_values(Path(folder), rounding)

            def attend(
                eager: Any,
                module: Any,
                query: Any,
                key: Any,
                value: Any,
                attention_mask: Any = None,
                **options: Any,
            ) -> tuple:
                query, key, _ = rounding.of_attention(query, key, value)
                again = heads[0][0].read(rows)
                if (key[0, 0] - again).norm() > 0.05 * again.norm():
                    raise NotComparableError("its keys depend on their neighbours")
                options.pop("indices", None)
                if not hasattr(self.block, "indexer"):
                    mask = self._mask_of(rows, attention_mask)
                else:
                    mask = _mask_of_lists(indexing.chosen, self.count)
                parts = _by_heads(partial(own_attention, eager), module, query, heads, mask, options)
                return torch.cat(list(parts), 2), None

            self.attend, self.has_attended = attend, True
            with indexing.choosing_for(rows):
                return self._output(self._call(rows, rounding))

    def _mask_of(self, rows: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor | None:
        if given is not None and "long_mask" not in vars(given):
            raise NotComparableError("it changes its mask by hand")
        return None if given is None else vars(given)["long_mask"].of(rows, self.count)

    def _keys_and_values(self, folder: Path, rounding: Rounding) -> list[tuple[RowFile, RowFile]]:
        def leave(eager: Any, module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> None:
            raise _AttendedError(*rounding.of_attention(query[:, :1], key, value)[1:])

        self.attend, heads = leave, list[tuple[RowFile, RowFile]]()
        # The queries of these rows are not needed, and cost more than their keys.
        idle = {
            each: partial(_zeros, each.out_features)
            for name, each in self.block.named_children()
            if name in ("q_proj", "q_b_proj")
        }
        for rows in torch.arange(self.count).split(CHUNK_ROWS):
            try:
                with replacing_forward(idle):
                    self._call(rows, rounding)
                raise NotComparableError("its reference needs a whole sequence at once")
            except _AttendedError as attended:
                keys, values = (each[0] for each in attended.args)
            if keys.shape[1] != len(rows):
                raise NotComparableError("its keys are not those of its own rows")
            size = 4 * (keys.numel() + values.numel()) // len(rows) * self.count
            if not heads and size > disk_usage(folder).free // 2:
                raise NotComparableError(f"its keys need {size >> 30} GiB. Set TMPDIR to a larger disk")
            heads = heads or [
                (
                    RowFile(folder / f"keys{head}", keys.shape[2], torch.float32),
                    RowFile(folder / f"values{head}", values.shape[2], torch.float32),
                )
                for head in range(len(keys))
            ]
            for files, *tensors in zip(heads, keys, values, strict=True):
                for file, tensor in zip(files, tensors, strict=True):
                    file.write(int(rows[0]), tensor)
        return heads

    def _call(self, rows: torch.Tensor, rounding: Rounding) -> Any:
        is_whole = len(rows) == self.count
        states = self.recorded.files["input"].read(rows)
        given = {
            place: states.view(self.shape if is_whole else (1, len(rows), -1))
            if place == self.place
            else tree_map_only(torch.Tensor, partial(self._argument, rows, rounding), each)
            if not isinstance(each, dict)  # which blocks use to hand on their keys
            else each
            for place, each in self._for_indexer(len(rows), rounding).items()
        }
        args = [each for place, each in given.items() if isinstance(place, int)]
        with nullcontext() if is_whole else _Numbered(rows):
            self.result = self.forward(
                *args, **{place: each for place, each in given.items() if isinstance(place, str)}
            )
        return self.result

    def _for_indexer(self, rows: int, rounding: Rounding) -> dict[int | str, Any]:
        """The arguments, with those that concern an indexer fitted to this many rows and this run."""
        arguments, counts = dict(self.arguments), self.arguments.get("attention_mask")
        if torch.is_tensor(counts) and counts.dim() < 3 and hasattr(self.block, "indexer"):
            arguments["attention_mask"] = counts[..., : counts.shape[-1] - self.count + rows]
        if arguments.get("prev_topk_indices") is not None:
            shared = self.choices.get(rounding.dtype is None)
            if shared is None and getattr(self.block, "indexer", None) is None:
                raise NotComparableError("it shares the list of a block that was not compared")
            unused = torch.zeros(1, rows, 1, dtype=torch.int32)
            arguments["prev_topk_indices"] = shared if rows == self.count else unused
        return arguments

    def _argument(self, rows: torch.Tensor, rounding: Rounding, tensor: torch.Tensor) -> torch.Tensor:
        if "long_mask" in vars(tensor):
            # A sparse block may join it to its list. Its result is not used, but its shape has to fit.
            return torch.zeros(1, 1, len(rows), len(rows)) if hasattr(self.block, "indexer") else tensor
        if tensor.is_meta:
            if (keys := self.recorded.files.get("keys")) and tensor.shape[:-1].numel() == keys.count:
                return keys.read(torch.arange(keys.count)).view(tensor.shape)
            if tensor.shape != self.shape:
                raise NotComparableError("its reference takes an input that depends on other weights")
            tensor = torch.zeros(()).expand(self.shape)  # a residual, which the engine adds outside the block
        if len(rows) != self.count and self.count in tensor.shape:
            tensor = tensor.index_select(tensor.shape.index(self.count), rows)
        return rounding.of(tensor)

    @staticmethod
    def _output(result: Any) -> torch.Tensor:
        output = result[0] if isinstance(result, tuple | list) else result
        return output.reshape(-1, output.shape[-1])


def own_attention(
    eager: Any, module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
) -> tuple:
    """The model's own eager attention, on a few rows at a time."""
    if eager is None:
        own = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        eager = own.args[0] if isinstance(own, partial) else usual_attention
    count, step = query.shape[2], max(MOST_VALUES // (len(query) * query.shape[1] * key.shape[2]), 1)

    def of_rows(start: int, tensor: torch.Tensor) -> torch.Tensor:
        return (
            tensor[..., start : start + step, :] if tensor.dim() == 4 and tensor.shape[2] == count else tensor
        )

    parts = []
    for start in range(0, count, step):
        rows, mask, others = tree_map_only(
            torch.Tensor, partial(of_rows, start), (query, attention_mask, options)
        )
        parts.append(eager(module, rows, key, value, mask, **others)[0])
    return torch.cat(parts, 1), None


def _by_heads(
    attention: Callable[..., tuple],
    module: Any,
    query: torch.Tensor,
    heads: list[tuple[RowFile, RowFile]],
    mask: Any,
    options: dict[str, Any],
) -> Iterator[torch.Tensor]:
    total, every = query.shape[1], torch.arange(heads[0][0].count)
    group = total // len(heads)
    for index, files in enumerate(heads):
        own = slice(index * group, (index + 1) * group)

        def of_heads(tensor: torch.Tensor, own: slice = own) -> torch.Tensor:
            return tensor[own] if tensor.shape == (total,) else tensor

        key, value = (file.read(every)[None, None] for file in files)
        parameters = module._parameters  # such as sinks, of which each head has one
        module._parameters = tree_map_only(torch.Tensor, of_heads, parameters)
        try:
            yield attention(
                module, query[:, own], key, value, mask, **tree_map_only(torch.Tensor, of_heads, options)
            )[0]
        finally:
            module._parameters = parameters


def _mask_of_lists(chosen: Any, keys: int) -> torch.Tensor:
    mask = torch.full((1, 1, chosen.shape[1], keys + 1), _HIDDEN)  # -1 lands in the last column
    return mask.scatter_(3, chosen[None].long() % (keys + 1), 0.0)[..., :keys]


def _zeros(width: int, states: torch.Tensor) -> torch.Tensor:
    return states.new_zeros(*states.shape[:-1], width)


class _Numbered(TorchFunctionMode):
    """Gives the true positions to a block that numbers its rows itself."""

    def __init__(self, rows: torch.Tensor) -> None:
        super().__init__()
        self.rows = rows

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is torch.arange and args == (len(self.rows),):
            return self.rows.clone()
        return function(*args, **kwargs or {})
