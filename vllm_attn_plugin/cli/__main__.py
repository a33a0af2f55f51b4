"""`python -m vllm_attn_plugin.cli`, for a checkout that is not installed."""

import sys

from vllm_attn_plugin.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
