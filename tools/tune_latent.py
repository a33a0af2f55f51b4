"""Times the latent kernel on a CUDA GPU under each of many tiles: python -m tools.tune_latent 'sparse-*'"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from itertools import product

import torch
from triton.testing import do_bench

from vllm_attn_plugin.cli.bench.latent import SHAPES
from vllm_attn_plugin.kernels.latent import list_launch
from vllm_attn_plugin.kernels.latent.list_tiles import ListTile

DEVICE = torch.device("cuda", 0)
# Heads, keys, warps and stages.
NARROW = [(16, 64, 4, 2), (16, 32, 4, 3), (16, 32, 4, 2), (16, 64, 4, 3), (32, 32, 4, 3)]
LEADING = [(16, 64, 4, 2), (16, 64, 4, 3), (16, 64, 4, 1), (32, 64, 4, 2), (64, 64, 8, 2)]
WIDE = [(64, 64, 8, 2), (64, 32, 8, 3), (64, 32, 8, 4)]
TILES = [
    *(ListTile(*each, part_width=width) for each in NARROW for width in (128, 512)),
    *(ListTile(*each, keys_lead=True, unchained=each[2] == 8, part_width=128) for each in LEADING),
    *(ListTile(*each, keys_lead=True, part_width=64) for each in LEADING[::3]),
    *(ListTile(*each, unchained=True, part_width=width) for each in WIDE for width in (256, 512)),
    ListTile(*WIDE[0], unchained=True, part_width=128),
]


def tiles_of(shape):
    fewest = min(shape.heads, 32) if shape.rows >= 8 else 16
    return [tile for tile in TILES if fewest <= tile.heads <= shape.heads]


def compile_ahead(shape, tile):
    """Triton's cache on disk hands the program to the process that times it."""
    try:
        list_launch.attend(replace(shape, rows=1, sequence_rows=1).call(DEVICE), tile)
    except Exception as error:
        return str(error)[-200:]
    return None


def microseconds(call, tile):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        list_launch.attend(call, tile)
    return 1000 * do_bench(graph.replay, warmup=1, rep=6, return_mode="median")


def main(*patterns):
    shapes = {name: shape for name, shape in SHAPES.items() if any(map(partial(fnmatch, name), patterns))}
    kinds = {
        name: replace(shape, rows=1, sequence_rows=1, keys=512, filled=1) for name, shape in shapes.items()
    }
    wanted = list({(kinds[name], tile) for name, shape in shapes.items() for tile in tiles_of(shape)})
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        errors = dict(zip(wanted, pool.map(compile_ahead, *zip(*wanted, strict=True)), strict=True))
    print(*{f"{tile[:4]}: {error}" for (_, tile), error in errors.items() if error}, sep="\n")
    for name, shape in shapes.items():
        call, times = shape.call(DEVICE), {}
        expected = list_launch.attend(call, TILES[0])
        splitting = (
            [(1, 64)] if shape.rows > 256 else product((1, 2, 3), (64, 128) if shape.rows == 1 else (64,))
        )
        for tile, (programs, keys) in product(tiles_of(shape), splitting):
            if not errors[kinds[name], tile]:
                tile = tile._replace(programs_per_unit=programs, split_keys=keys)
                is_right = (list_launch.attend(call, tile) - expected).abs().max() < 0.03
                times[" ".join(str(int(each)) for each in tile[:9]) + " WRONG" * (not is_right)] = (
                    microseconds(call, tile)
                )
        print(name, *(f"[{tile}] {times[tile]:.1f}" for tile in sorted(times, key=times.get)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
