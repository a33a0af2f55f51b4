"""vllm-ascend patches the whole process and can be its only platform, so `on_runner/` runs in another."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

pytest.importorskip("vllm")

ON_RUNNER = Path(__file__).with_name("on_runner")
ENGINE = ON_RUNNER.parents[2] / "engine"
SHARED = (
    "test_tiny_models.py::test_decoder_with_chunked_prefill_and_prefix_caching",
    "test_tiny_models.py::test_windowed_encoder",
    "test_images.py::test_gemma3_with_two_images_and_a_cache_hit_inside_one",
    "test_whisper.py",
)
WHOLE_MODELS = ["check_commands.py", "check_models.py", "check_speculation.py"]
ON_EVERY_RELEASE = ["check_choice.py", "check_device.py", "check_probe.py", "check_releases.py"]


def files_of(part):
    """Each part is a process of its own, so that the two can run at once."""
    if part == "whole models":
        return [ON_RUNNER / name for name in WHOLE_MODELS]
    if metadata.version("vllm").startswith("0.23."):  # the rest is written for the V2 runner
        names = ON_EVERY_RELEASE
    else:
        names = sorted({path.name for path in ON_RUNNER.glob("check_*.py")}.difference(WHOLE_MODELS))
    return [*(ON_RUNNER / name for name in names), *(f"{ENGINE}/{test}" for test in SHARED)]


@pytest.mark.only_on("ascend")
@pytest.mark.parametrize("part", ["whole models", "choice and our kernel"])
def test_on_its_real_runner(part, tmp_path):
    from huggingface_hub.constants import HF_HOME

    if not (version := metadata.version("vllm")).startswith(("0.23.", "0.35.")):
        pytest.skip(f"no vllm-ascend here is for vLLM {version}; `make test-compat` runs this")

    options = [
        "-q",
        "--tb=short",
        "--show-capture=no",
        "-p",
        "no:cacheprovider",
        "-p",
        "tests.platforms.ascend.on_runner.device",
    ]
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            *options,
            "--kernel=ascend",
            f"--basetemp={tmp_path / 'tests'}",
            *files_of(part),
        ],
        # vllm-ascend writes its settings into the working directory, and its logs under HOME.
        cwd=tmp_path,
        env=os.environ | {"HOME": str(tmp_path), "HF_HOME": HF_HOME},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
