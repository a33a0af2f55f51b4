"""Triton IR to SPIR-V. It runs in the environment of Intel's Triton, and imports nothing of ours.

Usage: back_end.py FOLDER WARPS STAGES gpu|cpu. From `program.ttir` it makes `program.ll`, `program.spv`
and `metadata.json`.
"""

import json
import re
import sys
from itertools import count
from pathlib import Path

from triton._C.libtriton import intel, ir
from triton.backends.intel.compiler import XPUBackend, XPUOptions

# What the driver reports of Battlemage and of Max alike.
CARD = {
    "sub_group_sizes": [16, 32],
    "has_subgroup_2d_block_io": True,
    "has_subgroup_matrix_multiply_accumulate": True,
    "has_bfloat16_conversions": True,
}
SHUFFLE = "_Z17sub_group_shuffleij"


def compiled(folder, options, card, metadata):
    """The LLVM IR."""
    context = ir.context()
    ir.load_dialects(context)
    intel.load_dialects(context)
    module = ir.parse_mlir_module(str(folder / "program.ttir"), context)
    module.context = context
    module = XPUBackend.make_ttgir(XPUBackend.make_ttir(module, metadata, options), metadata, options, card)
    code = XPUBackend.make_llir(module, metadata, options)
    context.disable_multithreading()
    return code


def software_dpas(kind):
    """Each of 16 lanes holds a column: of an 8x16 `a`, of a 16x16 `b` in pairs, and of the 8x16 sums `c`."""
    lines, numbers = [], count()

    def emit(instruction):
        lines.append(f"  {(name := f'%t{next(numbers)}')} = {instruction}")
        return name

    def low_half(word):
        if kind == "bf16":
            return emit(f"bitcast i32 {emit(f'shl i32 {word}, 16')} to float")
        half = emit(f"bitcast i16 {emit(f'trunc i32 {word} to i16')} to half")
        return emit(f"fpext half {half} to float")

    column, result = [], "%c"
    for pair in range(8):
        word = emit(f"extractelement <8 x i32> %b, i32 {pair}")
        column += [low_half(word), low_half(emit(f"lshr i32 {word}, 16"))]
    for row in range(8):
        own = emit(f"zext i16 {emit(f'extractelement <8 x i16> %a, i32 {row}')} to i32")
        total = emit(f"extractelement <8 x float> %c, i32 {row}")
        for lane, factor in enumerate(column):
            element = low_half(emit(f"call spir_func i32 @{SHUFFLE}(i32 {own}, i32 {lane})"))
            total = emit(f"fadd float {total}, {emit(f'fmul float {element}, {factor}')}")
        result = emit(f"insertelement <8 x float> {result}, float {total}, i32 {row}")
    head = "define spir_func <8 x float> @software_dpas(<8 x i16> %a, <8 x i32> %b, <8 x float> %c)"
    return "\n".join([f"{head} noinline convergent {{", *lines, f"  ret <8 x float> {result}", "}", ""])


def for_a_cpu(code):
    code = re.sub(r" !max_work_group_size !\d+", "", code)
    builtin = r"declare spir_func <8 x float> @(_Z\d+intel_sub_group_(b?f16)_b?f16_matrix_mad_k16\w+)\(.*\n"
    if dpas := re.search(builtin, code):
        code = code.replace(dpas[0], software_dpas(dpas[2])).replace(dpas[1], "software_dpas")
        if f"declare spir_func i32 @{SHUFFLE}" not in code:
            code += f"\ndeclare spir_func i32 @{SHUFFLE}(i32, i32)\n"
    return code


def main(folder, warps, stages, target):
    options = XPUOptions(num_warps=int(warps), num_stages=int(stages), allow_fp8e4nv=True)
    metadata = {}
    # A CPU has no 2D block loads, so there the compiler spells them out.
    code = compiled(folder, options, CARD | {"has_subgroup_2d_block_io": target == "gpu"}, metadata)
    code = code if target == "gpu" else for_a_cpu(code)
    (folder / "program.ll").write_text(code)
    (folder / "program.spv").write_bytes(XPUBackend.make_spv(code, metadata, options))
    (folder / "metadata.json").write_text(json.dumps(metadata))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
