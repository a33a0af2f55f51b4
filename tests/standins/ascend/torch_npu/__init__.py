"""A strict CPU stand-in for torch-npu's attention operators. It is no evidence about an NPU's speed.

Calls pass through the real wheel's schemas, are checked against the vendor's limits (`limits`), and
are computed from the vendor's contract (`behaviour`). Only the TND layout is modelled; an argument
that is not modelled raises. It does not create `torch.npu`, so no library takes this host for an NPU.

`calls` lists the operators that ran, as `(operator, arguments)`. Clear it before counting.

Each function in `behaviour` is one fact of the contract, and is looked up on every call. So a test
can break one fact alone::

    monkeypatch.setattr(torch_npu.behaviour, "diagonal", lambda query_len, key_len: 0)

`faults.FAULTS` has ready-made ones, as `{name: {function: replacement}}`::

    for function, replacement in torch_npu.faults.FAULTS["window one key too wide"].items():
        monkeypatch.setattr(torch_npu.behaviour, function, replacement)

To be another chip, set `torch_npu.npu.DEVICE_NAME`.
"""

import torch

from . import behaviour, faults, limits, npu, operators
from .registration import calls, register

__all__ = ["behaviour", "calls", "faults", "limits", "npu"]
__version__ = "2.14.0+standin"

register(operators.npu_fused_infer_attention_score_v2)
register(operators.npu_fusion_attention)
register(operators.npu_scatter_pa_kv_cache)

npu_fused_infer_attention_score_v2 = torch.ops.npu.npu_fused_infer_attention_score_v2
npu_fusion_attention = torch.ops.npu.npu_fusion_attention
npu_scatter_pa_kv_cache = torch.ops.npu.npu_scatter_pa_kv_cache
