"""Which attention kernels a build of vllm-xpu-kernels has. Each release compiles a different set."""

import re
import struct
from collections.abc import Iterator
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple

import torch

from vllm_attn_plugin.kernels.route import warn_once

TESTED_VERSION = "0.1.16.2"

# A head size rounds up to a bucket. Every library has these, and some have more.
_BUCKETS = {64, 96, 128, 192, 256, 512}
# Intel's dispatcher calls one instance of these templates for each kernel.
_INSTANCE = re.compile(rb"policy_dispatch_implI\d+(?:chunk|decode)_policy\w+\0")
_STRING_TABLE = 3


class Prefill(NamedTuple):
    bucket: int
    blocks_of_16: bool
    paged: bool
    causal: bool
    window: bool
    sinks: bool


class DecodeKernel(NamedTuple):
    group: int  # 8 for up to that many query heads per KV head, or else 16
    bucket: int
    key_tile: int
    window: bool
    sinks: bool


class Library(NamedTuple):
    """The kernels for one generation of cards."""

    prefill: frozenset[Prefill]
    decode: frozenset[DecodeKernel]
    prefill_buckets: list[int]
    decode_buckets: list[int]

    @classmethod
    def of(cls, prefill: set[Prefill], decode: set[DecodeKernel]) -> "Library":
        buckets = (sorted(_BUCKETS | {each.bucket for each in kernels}) for kernels in (prefill, decode))
        return cls(frozenset(prefill), frozenset(decode), *buckets)


class Wheel(NamedTuple):
    version: str | None
    libraries: tuple[Library, ...]


@cache
def installed() -> Wheel:
    """The installed wheel's version and kernels, read from its files with no need for a card.

    Without the package, the tested release is assumed.
    """
    try:
        folder = Path(import_module("vllm_xpu_kernels.flash_attn_interface").__file__ or "").parent
    except Exception:  # the kernel's `unavailable` gives the cause
        return Wheel(TESTED_VERSION, (tested_library(),))
    found = metadata.distributions(name="vllm-xpu-kernels", path=[str(folder.parent)])
    version = next((distribution.version for distribution in found), None)
    libraries = tuple(map(read_library, sorted(folder.glob("libattn_kernels_xe_*.so"))))
    if libraries and all(library.prefill and library.decode for library in libraries):
        return Wheel(version, libraries)
    warn_once(
        f"The libraries in {folder} do not name their attention kernels. Assuming those of "
        f"vllm-xpu-kernels {TESTED_VERSION}: the self-check will find any that is missing."
    )
    return Wheel(version, (tested_library(),))


def read_library(path: Path) -> Library:
    prefill, decode = set(), set()
    for name in _instances(path):
        flags = [word == "true" for word in re.findall(r"\b(?:true|false)\b", name)]
        sizes = [int(size) for size in re.findall(r"C<(\d+)>", name)]
        policy = re.search(r"chunk_policy_head(\d+)(_b16)?,", name)
        # We never ask for the later options, such as an LSE, nor for a causal decode.
        if policy and len(flags) >= 4 and not any(flags[4:]):
            prefill.add(Prefill(int(policy[1]), bool(policy[2]), *flags[:4]))
        elif len(sizes) == 3 and len(flags) >= 3 and not any([flags[0], *flags[3:]]):
            decode.add(DecodeKernel(sizes[0], sizes[1], sizes[2], flags[1], flags[2]))
    return Library.of(prefill, decode)


def _instances(path: Path) -> Iterator[str]:
    """The kernel names in a library's file. Newer releases export none, so the loader cannot be asked."""
    for names in _string_tables(path):
        for found in _INSTANCE.finditer(names):
            start = names.rfind(b"\0", 0, found.start()) + 1
            yield torch._C._demangle(names[start : found.end() - 1].decode())


def _string_tables(path: Path) -> Iterator[bytes]:
    """The string tables of a 64-bit ELF file, which are only a twentieth of an Intel library."""
    with path.open("rb") as file:
        if not (header := file.read(64)).startswith(b"\x7fELF\x02"):
            return
        start, count = struct.unpack("<40xQ12xH2x", header)
        file.seek(start)
        for kind, offset, size in struct.iter_unpack("<4xI16xQQ24x", file.read(64 * count)):
            if kind == _STRING_TABLE:
                file.seek(offset)
                yield file.read(size)


def tested_library() -> Library:
    """What `TESTED_VERSION` has for both Xe2 and Xe3."""
    prefill = {  # by (paged, causal, window, sinks)
        (False, False, False, False): (64, 80, 96, 128, 256),
        (False, True, False, False): (64, 128, 192, 256),
        (True, False, False, False): (64, 128),
        (True, True, False, False): (64, 96, 128, 192, 256, 512),
        (True, False, True, False): (64, 96, 128, 256),
        (True, False, False, True): (64, 128),
        (True, True, False, True): (64, 128),
        (True, False, True, True): (64, 128),
    }
    decode = {  # by (group, key tile, window, sinks)
        (8, 64, False, False): (64, 96, 128, 192, 256, 512),
        (8, 64, True, False): (64, 96, 128, 256),
        (8, 64, False, True): (64, 128),
        (8, 64, True, True): (64,),
        (16, 64, False, False): (64, 128, 256),
        (16, 64, True, False): (128,),
        (8, 32, False, False): (128, 512),
        (8, 32, True, False): (256,),
        (16, 32, False, False): (64,),
        (8, 16, False, False): (64, 128),
        (8, 16, True, False): (96, 128),
        (16, 16, False, False): (64, 128),
        (16, 16, True, False): (128,),
    }
    return Library.of(
        {Prefill(size, b16, *kind) for kind in prefill for size in prefill[kind] for b16 in (False, True)},
        {DecodeKernel(kind[0], size, *kind[1:]) for kind in decode for size in decode[kind]},
    )
