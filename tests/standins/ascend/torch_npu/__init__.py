"""A strict CPU stand-in for torch-npu's attention operators. It is no evidence about an NPU's speed.

Calls pass through the real wheel's schemas, are checked against the vendor's limits (`limits`), and
are computed from the vendor's contract (`behaviour`). TND is modelled, and BSND over pages; an argument
that is not modelled raises. It does not create `torch.npu`, so no library takes this host for an NPU.

`calls` lists the operators that ran, as `(operator, arguments)`. Clear it before counting.

Each function in `behaviour` is one fact of the contract, and is looked up on every call. So a test
can break one fact alone::

    monkeypatch.setattr(torch_npu.behaviour, "diagonal", lambda query_len, key_len: 0)

`faults.FAULTS` has ready-made ones, as `{name: {function: replacement}}`::

    for function, replacement in torch_npu.faults.FAULTS["window one key too wide"].items():
        monkeypatch.setattr(torch_npu.behaviour, function, replacement)

`graphs` captures and replays, and counts both. To be another chip, set `torch_npu.npu.DEVICE_NAME`.
"""

from . import atb, behaviour, faults, graphs, limits, npu, operators
from .registration import InferenceOperator, calls, register

__all__ = ["behaviour", "calls", "faults", "graphs", "limits", "npu"]
__version__ = "2.14.0+standin"

_FIRST_VERSIONS_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}

npu_fused_infer_attention_score = InferenceOperator(
    "npu_fused_infer_attention_score", operators.npu_fused_infer_attention_score_v2, _FIRST_VERSIONS_NAMES
)
npu_fused_infer_attention_score_v2 = InferenceOperator(
    "npu_fused_infer_attention_score_v2", operators.npu_fused_infer_attention_score_v2
)
_npu_fused_infer_attention_score_get_max_workspace = npu_fused_infer_attention_score.get_max_workspace
_npu_fused_infer_attention_score_v2_get_max_workspace = npu_fused_infer_attention_score_v2.get_max_workspace
npu_fusion_attention = register(operators.npu_fusion_attention)
npu_scatter_pa_kv_cache = register(operators.npu_scatter_pa_kv_cache)
_npu_paged_attention, _npu_paged_attention_get_workspace, _npu_reshape_and_cache = (
    register(getattr(atb, name), schema) for name, schema in atb.SCHEMAS.items()
)
