"""Stands in for vLLM's compiled operators. `run.sh` installs it as `vllm._C_stable_libtorch`.

Nothing here computes attention or writes a KV cache, and nothing waits for the device.
"""

import inspect
from functools import partial

import torch
from torch.fx.passes import split_module
from torch.nn.functional import gelu, silu

# vLLM looks these up as it imports its compiler passes and builds its layers. With no body, a call fails.
NAMED_ONLY = (
    *("dynamic_per_token_scaled_fp8_quant", "dynamic_scaled_fp8_quant", "static_scaled_fp8_quant"),
    *("per_token_group_fp8_quant", "silu_and_mul_per_block_quant", "silu_and_mul_quant"),
    *(
        "rms_norm_dynamic_per_token_quant",
        "rms_norm_per_block_quant",
        "rms_norm_static_fp8_quant",
    ),
    *("fused_add_rms_norm", "fused_add_rms_norm_static_fp8_quant", "fused_qk_norm_rope", "rotary_embedding"),
    *("gelu_fast", "gelu_new", "gelu_quick", "gelu_tanh"),
)
GATES = {"silu_and_mul": silu, "gelu_and_mul": gelu, "gelu_tanh_and_mul": partial(gelu, approximate="tanh")}
CUTLASS_QUERIES = (
    *("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "scaled_mm_supports_fp4"),
    "group_gemm_supported",
)


def gate_and_multiply(gate, out, both):
    gated, plain = both.chunk(2, -1)
    out.copy_(gate(gated) * plain)


def swigluoai_and_mul(out, both, alpha=1.702, limit=7.0):
    gate, up = both[..., ::2].clamp(max=limit), both[..., 1::2].clamp(-limit, limit)
    out.copy_((up + 1) * gate * torch.sigmoid(alpha * gate))


def rms_norm(out, rows, weight, epsilon):
    normed = torch.nn.functional.rms_norm(rows.float(), rows.shape[-1:], eps=epsilon).to(rows.dtype)
    out.copy_(normed if weight is None else normed * weight)


def alias(tensor, device, owner=None):
    """A tensor on `device` over the same addresses. It keeps only `owner` alive."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.owner = owner
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def weak_ref_tensor(tensor):
    return alias(tensor, tensor.device)


def get_cuda_view_from_cpu_tensor(tensor):
    """Under unified addressing, pinned memory has the same address on the device."""
    device = torch.device("cuda", torch.cuda.current_device())
    if not tensor.numel():
        return torch.empty_like(tensor, device=device)
    pinned = tensor.pin_memory()
    return alias(pinned, device, owner=pinned)


def get_max_shared_memory_per_block_device_attribute(index):
    return torch.cuda.get_device_properties(index).shared_memory_per_block_optin


def topk_softmax(weights, ids, _sources, logits, renormalize, bias=None, _is_padding=None):
    assert bias is None
    best, chosen = logits.float().nan_to_num().softmax(-1).topk(ids.shape[1])
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalize else best)
    ids.copy_(chosen)


def moe_sum(parts, out, _ids=None, expert_map=None):
    assert expert_map is None
    torch.sum(parts, 1, out=out)


def moe_align_block_size(ids, experts, block, slots, block_experts, total, expert_map=None, scatter=None):
    """Lists each expert's rows in turn, each list padded to whole blocks. A negative id has no expert."""
    assert expert_map is None and scatter is None
    flat, numbers = ids.flatten(), partial(torch.arange, device=ids.device)
    member = flat[:, None] == numbers(experts)
    padded = (member.sum(0) + block - 1) // block * block
    ends = padded.cumsum(0)
    places = ((ends - padded + member.cumsum(0) - 1) * member).sum(1).where(flat >= 0, len(slots))
    listed = slots.new_full((len(slots) + 1,), len(flat))
    slots.copy_(listed.scatter_(0, places, numbers(len(flat), dtype=slots.dtype))[:-1])
    owners = torch.searchsorted(ends, numbers(len(block_experts)) * block, right=True)
    block_experts.copy_(owners.where(owners < experts, -1))
    total.copy_(ends[-1:])


def define_operators(library):
    for name in NAMED_ONLY:
        library.define(f"{name}(Tensor x) -> ()")
    for name, gate in GATES.items():
        library.define(f"{name}(Tensor(a!) out, Tensor x) -> ()")
        library.impl(name, partial(gate_and_multiply, gate), "CompositeExplicitAutograd")
    library.define("rms_norm(Tensor(a!) result, Tensor input, Tensor? weight, float epsilon) -> ()")
    library.impl("rms_norm", rms_norm, "CompositeExplicitAutograd")
    for name in CUTLASS_QUERIES:
        setattr(torch.ops._C, f"cutlass_{name}", lambda *arguments: False)
    for namespace, functions in (
        (torch.ops._C, (swigluoai_and_mul, weak_ref_tensor, get_cuda_view_from_cpu_tensor)),
        (torch.ops._C_cuda_utils, (get_max_shared_memory_per_block_device_attribute,)),
        (torch.ops._moe_C, (topk_softmax, moe_sum, moe_align_block_size)),
    ):
        for function in functions:
            setattr(namespace, function.__name__, function)


def catch_up_with_torch():
    """vLLM 0.36 is written for torch 2.14. These two are missing from 2.11."""
    if not hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache = torch._C._host_emptyCache
    split = split_module.split_module
    if "tuple_return" not in inspect.signature(split).parameters:  # vLLM copes with bare outputs too
        split_module.split_module = lambda *args, tuple_return=False, **options: split(*args, **options)


LIBRARY = torch.library.Library("_C", "FRAGMENT")  # its operators last as long as it does
define_operators(LIBRARY)
catch_up_with_torch()
