"""A seeded slice of the sweep still gives what docs/reference/architectures.md says."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tools.sweep.results import Result, Trial

ROOT = Path(__file__).parents[1]
# Sinks and experts; chunks; values narrower than keys; a window that vLLM drops; a biased router.
ALWAYS = [
    "GptOssForCausalLM",
    "Llama4ForCausalLM",
    "MiMoV2FlashForCausalLM",
    "Qwen3ForCausalLM",
    "Ernie4_5_MoeForCausalLM",
]


def rows(page):
    """Each architecture's outcomes, without the gaps, whose last digit can vary between CPUs."""
    table = page.read_text().partition("## Results")[2].partition("## Unread")[0]
    found = re.findall(r"^\| (\w+) \|(.*)$", table, re.MULTILINE)[1:]
    return {architecture: re.sub(r"[Gg]ap [\d.e-]+", "", outcomes) for architecture, outcomes in found}


def test_a_slice_agrees_with_the_page(tmp_path):
    pytest.importorskip("vllm")
    documented = rows(ROOT / "docs/reference/architectures.md")
    chosen = {*ALWAYS, *random.Random(0).sample(sorted(documented), 4)}
    command = [
        sys.executable,
        "-m",
        "tools.sweep",
        *chosen,
        "--folder",
        tmp_path,
        "--page",
        tmp_path / "page",
    ]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert rows(tmp_path / "page") == {architecture: documented[architecture] for architecture in chosen}


RIGHT, WRONG = {"gap": 1e-6, "single_key_gap": 1e-6}, {"gap": 0.5, "single_key_gap": 1e-6}
MEND = [["window", "mended", ""]]


@pytest.mark.parametrize(
    ("served", "alone", "status"),
    [
        (Trial(**RIGHT, findings=MEND), Trial(**WRONG), "mended"),
        (Trial(**RIGHT, findings=MEND), Trial(**RIGHT), "false alarm"),
        (Trial(refusals=["unlike_reference"], error="refused"), Trial(**RIGHT), "false alarm"),
        (Trial(**WRONG, findings=MEND), Trial(**WRONG), "differs"),
        (Trial(**WRONG, unchecked="it cannot be read"), None, "differs"),
        (Trial(**WRONG, findings=[["cohere_window", "disputed", ""]]), None, "differs"),
        (Trial(gap=float("nan"), single_key_gap=0), None, "differs"),
    ],
)
def test_nothing_wrong_reads_as_a_pass(served, alone, status):
    assert Result("Model:default", served, alone).status == status
