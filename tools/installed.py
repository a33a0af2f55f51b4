"""Serves a model from a fresh environment outside the checkout: `python -m tools.installed REQUIREMENT`.

The requirement is a wheel, an sdist or a git URL. It is installed after vLLM, as a user would.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.server import CHAT_MODEL, serve

UV = Path(sys.executable).with_name("uv")


def main(requirement):
    with TemporaryDirectory() as folder:
        python = Path(folder, "bin", "python")
        subprocess.check_call([UV, "venv", "--quiet", "--python", sys.executable, folder])

        def install(what):
            subprocess.check_call([UV, "pip", "install", "--quiet", "--python", python, what])
            return set(
                subprocess.check_output([UV, "pip", "freeze", "--quiet", "--python", python]).splitlines()
            )

        before, after = install("vllm==0.36.0"), install(requirement)
        assert [line.startswith(b"vllm-attn-plugin") for line in before ^ after] == [True]

        subprocess.check_call([python.with_name("vllm-attn"), "doctor", "--time-limit=600"], cwd=folder)
        with serve(CHAT_MODEL, python=python) as server:
            reply = server.post(
                "/v1/completions", prompt="The capital of France is", temperature=0, max_tokens=4
            )
            assert server.series("vllm_attn_plugin_layers", "kernel") == {"torch": 30}
        assert "Paris" in reply["choices"][0]["text"], reply
        print(f"{requirement} served {CHAT_MODEL}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
