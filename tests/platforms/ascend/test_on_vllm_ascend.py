"""vllm-ascend patches the whole process and can be its only platform, so `on_runner/` runs in another."""

import os
import subprocess
import sys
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


@pytest.mark.only_on("ascend")
def test_attachment_bridges_and_whole_models_on_its_real_runner(tmp_path):
    from huggingface_hub.constants import HF_HOME

    files = [*sorted(ON_RUNNER.glob("check_*.py")), *(f"{ENGINE}/{test}" for test in SHARED)]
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
            *files,
        ],
        # vllm-ascend writes its settings into the working directory, and its logs under HOME.
        cwd=tmp_path,
        env=os.environ | {"HOME": str(tmp_path), "HF_HOME": HF_HOME},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
