"""Sends whatever the plugin launches to Intel's toolchain. The installed Triton makes the IR."""

import triton
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from vllm_attn_plugin.kernels.triton import tuning

# Triton IR is the same for every target, but making it needs one.
_TARGET = GPUTarget("cuda", 90, 32)
XE_CORES = 20


class Source:
    """A device program, specialised for the arguments of one launch."""

    def __init__(self, function, arguments, options):
        self.backend, self.function = make_backend(_TARGET), function
        self.large_registers = options.get("grf_mode") == "256"
        self.options = {name: value for name, value in options.items() if name != "grf_mode"}
        self.warps, self.stages = options.get("num_warps", 4), options.get("num_stages", 2)
        self.bind = create_function_from_signature(function.signature, function.params, self.backend)
        self.bound = self.bind(*arguments, **self.options)
        self.key = (function.__name__, str(self.bound[1:]))

    def tile(self):
        """In words, if it is an attention program."""
        constants = self.bound[0].get("C")
        return (
            constants
            and f"{getattr(constants, 'rows', None) or constants.heads} x {constants.keys}, {self.warps}"
        )

    def device_arguments(self, arguments, options):
        """Each with its type. Constants are part of the program."""
        options = {name: value for name, value in options.items() if name != "grf_mode"}
        values = self.bind(*arguments, **options)[0].values()
        typed = zip((kind for kind, _ in self.bound[1]), values, strict=True)
        return [(kind, value) for kind, value in typed if kind != "constexpr"]

    def triton_ir(self):
        backend, context = self.backend, ir.context()
        options, *specialised = self.function._pack_args(
            backend, self.options | {"sanitize_overflow": False}, *self.bound
        )
        ir.load_dialects(context)
        backend.load_dialects(context)
        module = ASTSource(self.function, *specialised).make_ir(
            _TARGET, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
        manager = ir.pass_manager(context)
        passes.common.add_inliner(manager)
        passes.common.add_canonicalizer(manager)
        passes.common.add_symbol_dce(manager)
        manager.run(module, "inline")
        return module.str_nodebug()


class _Program:
    def __init__(self, source, launch):
        self.source, self.launch = source, launch

    def __getitem__(self, grid):
        return lambda *arguments, **options: self.launch(
            grid, self.source.device_arguments(arguments, options)
        )


def intercept(build):
    """From now on the CPU passes for an Intel card. `build(source)` returns `launch(grid, arguments)`."""
    programs = {}

    def run(function, *arguments, grid, warmup, **options):
        source = Source(function, arguments, options)
        if source.key not in programs:
            programs[source.key] = _Program(source, build(source))
        if not warmup:
            programs[source.key][grid](*arguments, **options)
        return programs[source.key]

    triton.JITFunction.run = run
    tuning.card_of = lambda device: tuning.Card("intel", XE_CORES)
