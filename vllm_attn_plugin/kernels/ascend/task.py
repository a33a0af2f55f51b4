"""A call in the form that a graph can issue again, with other lengths."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch


class Task(NamedTuple):
    """`operator(**arguments, workspace=make_workspace())` writes into tensors that are among `arguments`."""

    operator: Callable[..., Any]
    arguments: dict[str, Any]
    make_workspace: Callable[[], torch.Tensor]

    @classmethod
    def of_inference(
        cls, arguments: dict[str, Any], out: torch.Tensor, log_sum_exp: torch.Tensor | None = None
    ) -> "Task":
        torch_npu = import_module("torch_npu")
        outputs = [out, out.new_empty(1) if log_sum_exp is None else log_sum_exp]
        return cls(
            torch_npu.npu_fused_infer_attention_score_v2.out,
            arguments | {"out": outputs},
            partial(torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace, **arguments),
        )


Launch = Callable[[Task], None]
