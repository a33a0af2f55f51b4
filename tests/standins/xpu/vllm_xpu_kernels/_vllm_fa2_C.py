"""The attention operator, with the wheel's schema, for CPU tensors."""

import torch
from xpu_standin import RELEASE, attention

SCHEMA = (
    "varlen_fwd(Tensor q, Tensor k, Tensor v, Tensor!? out, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    "Tensor? seqused_k, Tensor? leftpad_k, Tensor? block_table, Tensor? alibi_slopes, int max_seqlen_q, "
    "int max_seqlen_k, float p_dropout, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, "
    "float softmax_scale, Tensor? softmax_sink, bool zero_tensors, bool is_causal, int window_size_left, "
    "int window_size_right, float softcap, bool return_softmax, Generator? gen, int? num_splits, "
    "bool mix_batch, Tensor? splits_per_seq, Tensor? work_list) -> Tensor[]"
)
_HAS_Q_SCALE = RELEASE != "0.1.14.1"
if not _HAS_Q_SCALE:
    SCHEMA = SCHEMA.replace("Tensor? q_scale, ", "")


def varlen_fwd(*arguments):
    return attention.varlen_fwd(*arguments[:13], *[None] * (not _HAS_Q_SCALE), *arguments[13:])


_library = torch.library.Library("_vllm_fa2_C", "FRAGMENT")
_name = _library.define(SCHEMA)
for _key in ("CPU", "XPU"):  # the second makes the operator available to a faked device
    _library.impl(_name, varlen_fwd, _key)
