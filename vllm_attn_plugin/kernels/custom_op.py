"""`attention()` and `Plan.run` as one opaque operator, so that `torch.compile` keeps its graph whole."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import torch

from vllm_attn_plugin.kernels.arguments import Options
from vllm_attn_plugin.kernels.plan import EagerPlan
from vllm_attn_plugin.visibility.batch import UNBOUNDED
from vllm_attn_plugin.visibility.rule import Visibility

_plans: WeakValueDictionary[int, EagerPlan] = WeakValueDictionary()


def handle_of(plan: EagerPlan) -> torch.Tensor:
    """A handle by which the operator finds `plan`. Being a tensor, it needs no new graph for a new plan."""
    _plans[id(plan)] = plan
    return torch.tensor(id(plan), device="cpu")


def flat_plan(
    batch: Sequence[Visibility], block_table: torch.Tensor | None, kernel: str | None, strict: bool | None
) -> dict[str, Any]:
    """The operator's arguments for a plan that has no handle, as it was made inside the graph."""
    rules = []
    for rule in batch:
        rules += [rule.query_len, rule.key_len, int(rule.causal), min(rule.window or 0, UNBOUNDED)]
        rules += [int(rule.clamp_spans), min(rule.prefix, UNBOUNDED), len(rule.spans)]
        rules += [edge for span in rule.spans for edge in span]
    return {"rules": rules, "block_table": block_table, "kernel_name": kernel, "strict": strict}


def traced_run(
    plan: dict[str, Any],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    out: torch.Tensor | None,
    options: Options,
) -> torch.Tensor:
    """Run attention through the custom operator. `plan` is the result of `flat_plan`, or holds a `handle`."""
    named = list(zip(Options._fields, options, strict=True))
    numbers = {name: float(given) for name, given in named if isinstance(given, (int, float))}
    tensors = {
        name: torch.as_tensor(given).detach()
        for name, given in named
        if given is not None and name not in numbers
    }
    inputs = [query.detach(), key.detach(), value.detach(), *tensors.values()]
    if out is None:
        out = query.new_empty(*query.shape[:2], value.shape[-1])
    _operator(out, inputs, list(numbers.values()), " ".join([*tensors, *numbers]), **plan)
    return out


# The operator lowers its batch on the host, which a replayed graph would skip.
@torch.library.custom_op(
    "vllm_attn_plugin::attention", mutates_args=["out"], tags=(torch.Tag.cudagraph_unsafe,)
)
def _operator(
    out: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    numbers: Sequence[float],
    option_names: str,
    handle: torch.Tensor | None = None,
    rules: Sequence[int] | None = None,
    block_table: torch.Tensor | None = None,
    kernel_name: str | None = None,  # Inductor has an argument of its own called `kernel`
    strict: bool | None = None,
) -> None:
    if handle is None:
        plan = EagerPlan(list(_rules(iter(rules or ()))), block_table, kernel_name, strict)
    else:
        plan = _plans[int(handle)]
    (query, key, value), given = tensors[:3], [*tensors[3:], *numbers]
    plan.run(query, key, value, out, Options(**dict(zip(option_names.split(), given, strict=True))))


def _rules(numbers: Iterator[int]) -> Iterator[Visibility]:
    for query_len in numbers:
        key_len, causal, window, clamp_spans, prefix, span_count = islice(numbers, 6)
        yield Visibility(
            query_len,
            key_len,
            causal=bool(causal),
            window=window or None,
            spans=[(next(numbers), next(numbers)) for _ in range(span_count)],
            clamp_spans=bool(clamp_spans),
            prefix=prefix,
        )
