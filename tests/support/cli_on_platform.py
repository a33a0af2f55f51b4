"""`python -m tests.support.cli_on_platform PLATFORM ...` is `vllm-attn ...` over that vendor's stand-in."""

import os
import sys

from tests.support.on_platform import on_platform
from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.main import main

if __name__ == "__main__":
    if "--stock" in sys.argv:  # faking the device loads the plugin before the command can set this
        os.environ[settings.SKIP_VARIABLE] = settings.ALL
    with on_platform(sys.argv[1]) as options:
        flags = [f"--worker-cls={options['worker_cls']}", "--enforce-eager"] if options else []
        sys.exit(main([*sys.argv[2:], *flags]))
