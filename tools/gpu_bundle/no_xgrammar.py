"""`run.sh` installs this as `xgrammar`, which is too large to copy. vLLM can then import any name from it."""

import sys


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})


for _part in ("structural_tag", "openai_tool_call_schema"):
    sys.modules[f"{__name__}.{_part}"] = sys.modules[__name__]
