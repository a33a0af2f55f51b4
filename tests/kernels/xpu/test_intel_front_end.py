"""The half of `make intel` that needs no toolchain, so that it keeps up with the kernel."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.only_on("xpu")

SCRIPT = """
from tools.intel import compile, conformance, front_end, older_ir

sources, grids = [], []
front_end.intercept(lambda source: sources.append(source) or (lambda grid, arguments: grids.append(grid)))
compile.launch_all(compile.LAYERS["128"])
assert len(grids) == 2 and all(map(all, grids)), f"Intel's launcher submits even an empty grid: {grids}"
tall, flat, write = sources
assert "tt.descriptor_load" in (text := flat.triton_ir())
assert "descriptor" not in older_ir.downgraded(text)
assert "inline_asm" not in text + write.triton_ir(), "NVIDIA's instructions are in Intel's programs"
"""


def test_intels_programs_load_by_descriptor_and_no_grid_is_empty(pytestconfig):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=pytestconfig.rootpath,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
