"""The README's commands print what it shows."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

README = (Path(__file__).parents[1] / "README.md").read_text()
EXAMPLES = re.findall(r"^\$ \.venv/bin/vllm-attn (.*)\n((?:[^$`\n].*\n)+)", README, re.MULTILINE)


def without_rounding(text):
    return " ".join(re.sub(r"\d\.?\d*e-\d+", "tiny", text).split())


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "shown"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_a_command_prints_what_is_shown(arguments, shown):
    command = [Path(sys.executable).with_name("vllm-attn"), *shlex.split(arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == ("FAILED" in shown), done.stderr
    for line in shown.splitlines():
        assert without_rounding(line) in without_rounding(done.stdout)
