"""Every planted fault against start-up and plain `verify`."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.checks.test_planted_faults import CPU, caught_at_start_up
from tests.support.planted import FAULTS, planted
from vllm_attn_plugin.cli.verify import conformance
from vllm_attn_plugin.kernels.route import resolve

pytestmark = [pytest.mark.slow, pytest.mark.only_on("ascend", "xpu")]


def test_start_up_catches_nine_in_ten(kernel):
    missed = [name for name in FAULTS if not caught_at_start_up(kernel, name)]
    print(f"\nStart-up on {kernel} caught {len(FAULTS) - len(missed)} of {len(FAULTS)}. It missed {missed}")
    assert len(missed) <= len(FAULTS) // 10


@pytest.mark.parametrize("name", FAULTS)
def test_verify_catches_it(kernel, name):
    with planted(name):
        outcomes = conformance.outcomes([resolve(kernel, CPU, strict=True)], [torch.float16], CPU, None)
        fault = next((outcome.fault for outcome in outcomes if outcome.fault), None)
    assert fault
    assert fault.startswith("it raised") == name.startswith("raises"), fault


def test_verify_passes_the_operator_as_it_is(kernel):
    assert not conformance.sweep([resolve(kernel, CPU, strict=True)], [torch.float16], CPU, None).failures


# A plain model has no window, sinks or scale of its own, and this deployment does not reach the other sizes.
CANNOT_BE_MET = (
    "window",
    "sinks",
    "ignores the scale",
    "beyond 512 seq",
    "lengths cut to 16",
    "ids cut to 16",
)


def test_the_probe_catches_what_a_plain_model_on_stock_can_meet(kernel, tmp_path, pytestconfig):
    python = pytestconfig.rootpath / ".venv-0.35/bin/python" if kernel == "ascend" else sys.executable
    paths = os.pathsep.join([str(pytestconfig.rootpath), os.environ["PYTHONPATH"]])
    command = [python, "-m", "tests.support.planted_on_stock", kernel, tmp_path]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True)
    missed = json.loads((tmp_path / "missed.json").read_text())
    assert [name for name in missed if not any(word in name for word in CANNOT_BE_MET)] == []
