"""Writes the tables in `docs/reference/support.md` from the kernels' declarations."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.latent.kernels import LATENT_KERNELS
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES, LayerShape, dtype_name
from vllm_attn_plugin.visibility.features import Feature

PAGE = Path(__file__).parents[2] / "docs/reference/support.md"
START, END = "<!-- generated: start -->\n", "<!-- generated: end -->\n"
KERNELS = [get_kernel(name) for name in settings.KERNEL_NAMES]


def _takes_head_size(kernel: Kernel, size: int) -> bool:
    layer = LayerShape(
        torch.device("meta"), torch.float16, torch.float16, 8, 8, size, size, kernel.preferred_block_size
    )
    return kernel.unsupported(layer, frozenset({Feature.CAUSAL})) is None


def _rows() -> Iterator[list[str]]:
    def row(title: str, has: list[bool]) -> list[str]:
        return [
            title,
            *("yes" if yes else f"→ `{each.fallback}`" for each, yes in zip(KERNELS, has, strict=True)),
        ]

    yield ["", *(f"`{kernel.name}`" for kernel in KERNELS)]
    yield ["---"] * (len(KERNELS) + 1)
    for feature in Feature:
        yield row(feature.value, [feature not in kernel.lacks for kernel in KERNELS])
    for dtype in FLOAT_DTYPES:
        yield row(dtype_name(dtype), [dtype in kernel.dtypes for kernel in KERNELS])
    for size in (64, 80, 128, 256, 512, 768):
        yield row(f"causal heads of {size}", [_takes_head_size(kernel, size) for kernel in KERNELS])
    yield ["latent attention", *("yes" if kernel.name in LATENT_KERNELS else "stock's" for kernel in KERNELS)]
    yield ["replays in a graph", *("yes" if kernel.replays_in_graphs else "no" for kernel in KERNELS)]
    yield [
        "survives NaN in unseen keys",
        *("yes" if kernel.ignores_unseen_keys else "no" for kernel in KERNELS),
    ]
    yield ["preferred block size", *(str(kernel.preferred_block_size) for kernel in KERNELS)]


def _reasons() -> Iterator[list[str]]:
    lacking = defaultdict(list)
    for kernel in KERNELS:
        for feature, reason in kernel.lacks.items():
            lacking[feature.value, reason].append(f"`{kernel.name}`")
    yield from (["Kernel", "Lacks", "Because"], ["---"] * 3)
    yield from ([", ".join(names), *gap] for gap, names in lacking.items())


def updated_page() -> str:
    before, _, rest = PAGE.read_text().partition(START)
    tables = ("".join(f"| {' | '.join(row)} |\n" for row in rows) for rows in (_rows(), _reasons()))
    return before + START + "\n".join(tables) + END + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(updated_page())
