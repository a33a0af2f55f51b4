"""Hopper can set a launch up while the one before it still runs, which saves a microsecond each time."""

import triton
import triton.language as tl

# A program launched with these options must call `await_earlier_launches` before it touches memory.
OPTIONS = {"launch_pdl": True}


# Triton has functions for these two, but only in builds with NVIDIA's back end.
@triton.jit
def await_earlier_launches():
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def admit_next_launch():
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
