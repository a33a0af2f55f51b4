"""The programs that `install.sh` unpacks."""

import hashlib
import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tools.intel.older_ir import downgraded

BACK_END = Path(__file__).with_name("back_end.py")


class Compiled(NamedTuple):
    folder: Path
    name: str
    threads: int
    local_bytes: int

    @property
    def spirv(self):
        return self.folder / "program.spv"

    def calls(self, builtin):
        return len(
            re.findall(rf"call spir_func [^@]*@\S*(?:{builtin})", (self.folder / "program.ll").read_text())
        )


class Toolchain:
    def __init__(self, folder):
        self.folder = Path(folder).resolve()

    def compile(self, source, target):
        """For a "gpu" or a "cpu". Results are kept, by their input."""
        text = downgraded(source.triton_ir())
        # This release's prefetching crashes on a block pointer that is made inside the loop.
        settings = [str(source.warps), str(1 if "tt.make_tensor_ptr" in text else source.stages), target]
        digest = hashlib.sha256(repr((text, settings, BACK_END.read_text())).encode()).hexdigest()
        folder = self.folder / "programs" / digest[:16]
        if not (folder / "metadata.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "program.ttir").write_text(text)
            self._run(folder, self.folder / "triton/bin/python", BACK_END, folder, *settings)
        metadata = json.loads((folder / "metadata.json").read_text())
        return Compiled(
            folder, metadata["name"], source.warps * metadata["threads_per_warp"], metadata["shared"]
        )

    def spilled_bytes(self, program, card, large_registers):
        """For each thread, in the card's own code."""
        binary = program.folder / f"{card}-{256 if large_registers else 128}.bin"
        if not binary.exists():
            flags = "-cl-intel-256-GRF-per-thread" if large_registers else ""
            options = ["-spirv_input", "-device", card, "-options", flags]
            self._ocloc(program.folder, "compile", "-file", program.spirv, "-o", binary, *options)
        # The binary describes each of its kernels in YAML, and leaves out a spill of zero.
        (description,) = re.findall(
            rb"- name: +%s\n(.*?)payload_arguments" % program.name.encode(),
            binary.read_bytes(),
            re.DOTALL,
        )
        return int((re.search(rb"spill_size: +(\d+)", description) or [0, 0])[1])

    def versions(self):
        packages = [*self.folder.glob("triton/lib/*/site-packages/triton_xpu-*.dist-info")]
        packages += [
            *self.folder.glob("apt/archives/intel-ocloc_*"),
            *self.folder.glob("apt/archives/libigc2_*"),
        ]
        packages += self.folder.glob("opencl/conda-meta/intel-opencl-rt-*")
        return ", ".join(
            " ".join(re.match(r"(.+?)[-_](\d[\d.b]*\d)", path.name).groups()) for path in packages
        )

    def _ocloc(self, folder, *arguments):
        libraries = self.folder / "ocloc/usr/lib/x86_64-linux-gnu"
        program = max(self.folder.glob("ocloc/usr/bin/ocloc*"))
        self._run(
            folder, libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, program, *arguments
        )

    def _run(self, folder, *command):
        environment = {"TRITON_DISABLE_LINE_INFO": "1", "HOME": str(self.folder)}
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"Building {folder} failed: {(result.stdout + result.stderr)[:2000]}")
