"""`vllm-attn` on vllm-ascend's real runner and backend, over the stand-in's operators."""

import os
import sys
from importlib import import_module

from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.main import main

if __name__ == "__main__":
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if "--stock" in sys.argv:  # faking the device loads the plugin before the command can set this
        os.environ[settings.SKIP_VARIABLE] = settings.ALL
    stdout, sys.stdout = sys.stdout, sys.stderr  # vLLM's logger keeps the stream that it first sees
    device = import_module("tests.platforms.ascend.on_runner.device")
    sys.stdout = stdout
    import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()
    with device._Unpinned():
        sys.exit(main([*sys.argv[1:], f"--worker-cls={device.WORKER}", "--enforce-eager"]))
