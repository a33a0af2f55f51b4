"""The stand-in, against the wheel's own binaries and reference."""

import mmap
import re
from importlib import import_module

import pytest
import torch

pytestmark = pytest.mark.only_on("xpu")

BOTH = (False, True)


def find(library, pattern):
    from vllm_xpu_kernels import WHEEL

    with (WHEEL / library).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return {found.decode() for found in re.findall(pattern.encode(), data)}


def instances(generation):
    """The template arguments of one library's prefill and decode kernels, from their mangled names."""
    prefill, decode = set(), set()
    for name in find(f"libattn_kernels_xe_{generation}.so", r"policy_dispatch_implI\d+(\w+?)EvR"):
        flags = "".join(re.findall("Lb([01])", name))
        if policy := re.match(r"chunk_policy_head(\d+)(_b16)?", name):
            if "1" not in flags[4:]:  # we ask for neither an LSE nor Xe3's last option
                prefill.add((int(policy[1]), bool(policy[2]), flags[:4]))
        elif "1" not in flags[0] + flags[3:]:  # decode is never causal
            sizes = []
            for size, repeated in re.findall(r"Li(\d+)|S([3467])_", name):  # S3_ or S6_ is the first
                sizes.append(int(size) if size else sizes[int(repeated) % 3])
            decode.add((tuple(sizes), flags[1:3]))
    return prefill, decode


def test_the_standin_has_the_kernels_that_both_generations_have():
    from xpu_standin import RELEASE
    from xpu_standin.compiled import DECODE, PREFILL

    prefill_2, decode_2 = prefill_3, decode_3 = instances(2)
    if RELEASE != "0.1.14.1":  # which has no library for Xe3
        prefill_3, decode_3 = instances(3)
        prefill_3 |= {(80, *rest) for bucket, *rest in prefill_3 if bucket == 96}  # Xe3 rounds 80 up
    listed = {(bucket, b16, flags) for bucket in PREFILL for b16 in BOTH for flags in PREFILL[bucket].split()}
    assert listed == prefill_2 & prefill_3
    assert {(shape, flags) for shape in DECODE for flags in DECODE[shape].split()} == decode_2 & decode_3


@pytest.mark.parametrize("module", ["_C", "_vllm_fa2_C", "_xpu_C"])
def test_schemas_are_those_of_the_wheel(module):
    schema = import_module(f"vllm_xpu_kernels.{module}").SCHEMA
    (real,) = find(f"{module}.abi3.so", schema.split("(")[0] + r"\((?:Tensor|int) [^\0]+")
    assert torch._C.parse_schema(schema) == torch._C.parse_schema(real)


def test_the_wrapper_is_that_of_the_tested_wheel():
    from vllm_xpu_kernels import WHEEL, flash_attn_interface
    from xpu_standin import RELEASE

    assert flash_attn_interface.__file__.startswith(str(WHEEL))
    assert (WHEEL.parent / f"vllm_xpu_kernels-{RELEASE}.dist-info").is_dir()


def call(head_size=128, **options):
    """A chunk of 20 rows over 100 keys, through the wheel's wrapper."""
    from vllm_xpu_kernels import flash_attn_varlen_func

    random = torch.Generator().manual_seed(0)
    query = torch.randn(20, 2, head_size, generator=random).half()
    key, value = torch.randn(2, 2, 64, 1, head_size, generator=random).half()
    starts, lengths, table = (torch.tensor(each, dtype=torch.int32) for each in ([0, 20], [100], [[1, 0]]))
    return flash_attn_varlen_func(
        query, key, value, 20, starts, 100, seqused_k=lengths, block_table=table, **options
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "window_size": (5, 0)},
        {"window_size": (5, 3)},
        {"s_aux": torch.tensor([4, -1]).half(), "causal": True, "head_size": 64},
    ],
    ids=["full", "causal", "window", "two-sided window", "sinks"],
)
def test_the_standin_agrees_with_the_wheels_python_reference(calls, monkeypatch, options):
    native = call(**options)
    monkeypatch.setattr("xpu_standin.compiled.has_prefill", lambda *flags: False)
    torch.testing.assert_close(native, call(**options), atol=5e-3, rtol=0)
    assert [each.kernels for each in calls] == [("prefill", "decode"), ("not compiled",)]


def test_the_standin_keeps_the_traps(calls):
    assert call(softcap=0.5, alibi_slopes=torch.ones(2)).equal(call())
    with pytest.raises(TypeError, match="dynamic_causal"):
        call(dynamic_causal=torch.ones(1))
    call(head_size=512)
    assert calls[-1].kernels == ("not compiled",)


def attend(query_lens, key_lens, values):
    """Zero queries, so each row is the mean of its sequence's values. Unwritten rows are -1."""
    from vllm_xpu_kernels import flash_attn_varlen_func

    blocks = -(-max(key_lens) // 64)
    cache = torch.tensor(values).half().repeat_interleave(blocks * 64 * 128).view(-1, 64, 1, 128)
    query = torch.zeros(sum(query_lens), 1, 128).half()
    starts, lengths = torch.tensor([0, *query_lens]).cumsum(0).int(), torch.tensor(key_lens).int()
    tensors = {"seqused_k": lengths, "block_table": torch.arange(len(cache)).int().view(-1, blocks)}
    out = flash_attn_varlen_func(
        query, cache, cache, max(query_lens), starts, max(key_lens), out=query - 1, **tensors
    )
    return out[:, 0, 0].tolist()


def test_the_standin_keeps_the_decode_kernels_traps(calls):
    assert attend([0, 2], [5, 5], [7, 1]) == [7, 1]  # a sequence with no rows takes the next one's
    assert attend([1, 1], [0, 5], [7, 1]) == [-1, 1]
    assert str(attend([1, 1], [0, 1024], [7, 1])) == "[nan, 1.0]"
    assert [call.splits for call in calls] == [1, 1, 4]
    assert attend([1], [1984], [1000]) == [1000]
    assert attend([1], [2048], [1000]) == [torch.inf]  # a split's sum overflows
