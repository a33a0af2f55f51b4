"""Just enough OpenCL to run SPIR-V on Intel's CPU device, over the host's own memory."""

import ctypes
import os

CPU_DEVICE, BUILD_LOG = 2, 0x1183
SCALARS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float, "u1": ctypes.c_bool}


class CpuDevice:
    def __init__(self, prefix):
        os.environ["OCL_ICD_VENDORS"] = str(prefix / "etc/OpenCL/vendors")
        self.library = ctypes.CDLL(str(prefix / "lib/libOpenCL.so.1"))
        platform, self.device = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("GetPlatformIDs", 1, ctypes.byref(platform), None)
        self.call("GetDeviceIDs", platform, ctypes.c_ulong(CPU_DEVICE), 1, ctypes.byref(self.device), None)
        self.context = self.create("Context", None, 1, ctypes.byref(self.device), None, None)
        self.queue = self.create("CommandQueueWithProperties", self.context, self.device, None)

    def call(self, name, *arguments):
        if status := getattr(self.library, f"cl{name}")(*arguments):
            raise RuntimeError(f"cl{name} returned {status}")

    def create(self, name, *arguments):
        function, status = getattr(self.library, f"clCreate{name}"), ctypes.c_int()
        function.restype = ctypes.c_void_p
        handle = function(*arguments, ctypes.byref(status))
        if status.value:
            raise RuntimeError(f"clCreate{name} returned {status.value}")
        return ctypes.c_void_p(handle)

    def load(self, compiled):
        spirv = compiled.spirv.read_bytes()
        program = self.create("ProgramWithIL", self.context, spirv, ctypes.c_size_t(len(spirv)))
        if self.library.clBuildProgram(program, 1, ctypes.byref(self.device), b"", None, None):
            log = ctypes.create_string_buffer(2**20)
            self.call(
                "GetProgramBuildInfo", program, self.device, BUILD_LOG, ctypes.c_size_t(2**20), log, None
            )
            raise RuntimeError(f"Building {compiled.spirv} failed: {log.value.decode()[:2000]}")
        return self.create("Kernel", program, compiled.name.encode())

    def launch(self, kernel, compiled, grid, arguments):
        for index, (kind, value) in enumerate(arguments):
            if kind.startswith("*"):
                self.call("SetKernelArgSVMPointer", kernel, index, ctypes.c_void_p(value.data_ptr()))
            else:
                scalar = SCALARS[kind](value)
                self.call(
                    "SetKernelArg",
                    kernel,
                    index,
                    ctypes.c_size_t(ctypes.sizeof(scalar)),
                    ctypes.byref(scalar),
                )
        if compiled.local_bytes:
            self.call("SetKernelArg", kernel, len(arguments), ctypes.c_size_t(compiled.local_bytes), None)
        sizes, (x, y, z) = ctypes.c_size_t * 3, (*grid, 1, 1)[:3]
        everything, group = sizes(x * compiled.threads, y, z), sizes(compiled.threads, 1, 1)
        self.call("EnqueueNDRangeKernel", self.queue, kernel, 3, None, everything, group, 0, None, None)
        self.call("Finish", self.queue)
