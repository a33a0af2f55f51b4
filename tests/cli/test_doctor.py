import os
from types import SimpleNamespace

import pytest

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.cli.packages import misfits

PATIENT = ("doctor", "--json", "--time-limit", 300)


@pytest.fixture
def stub(tmp_path, monkeypatch):
    """Hides a package behind a module of this source."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return lambda name, source: (tmp_path / f"{name}.py").write_text(source)


def test_a_healthy_host(cli):
    outcome = cli(*PATIENT)
    data = outcome.data
    assert (outcome.code, data["problems"], data["warnings"]) == (0, [], [])
    assert data["selects"].startswith("the torch kernel")
    assert data["kernels"]["torch"] == {"available": True, "cause": None}
    assert "vllm_xpu_kernels" in data["kernels"]["xpu"]["cause"]
    assert (data["patches"]["oversized_images"]["active"], data["patches"]["long_spans"]["active"]) == (
        True,
        False,
    )
    assert (data["patches"]["cpu_runner"]["active"], data["patches"]["ascend_worker"]["active"]) == (
        True,
        False,
    )
    assert all(patch["reason"] and patch["scope"] and patch["exit"] for patch in data["patches"].values())


def test_an_allow_list_that_excludes_us(cli, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "ascend")
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "torch")
    outcome = cli(*PATIENT)
    assert outcome.code == 1
    assert "no platform" in outcome.data["problems"][0]
    assert "VLLM_PLUGINS='ascend' shuts the plugin out" in outcome.data["problems"][1]


@pytest.mark.parametrize(("strict", "section"), [("0", "warnings"), ("1", "problems")])
def test_a_vendor_library_that_fails_to_import(cli, stub, monkeypatch, strict, section):
    stub("torch_npu", "raise ImportError('libhccl.so: cannot open shared object file')")
    stub("vllm", "raise ImportError('left out, to save time')")
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "ascend")
    monkeypatch.setenv(settings.STRICT_VARIABLE, strict)
    assert sum("libhccl.so" in line for line in cli(*PATIENT).data[section]) == 1


def test_a_torch_npu_that_breaks_vllms_import_is_blamed(cli, stub):
    stub("torch_npu", "raise ImportError('libhccl.so: cannot open shared object file')")
    (problem,) = cli(*PATIENT).data["problems"]
    assert "torch_npu is installed but fails to import" in problem and "libhccl.so" in problem
    assert "Install one of those" not in problem


@pytest.mark.parametrize(
    ("source", "named"),
    [("raise OSError('libcuda.so is missing')", "libcuda.so"), ("import os; os._exit(9)", "status 9")],
)
def test_a_torch_that_cannot_be_imported(cli, stub, source, named):
    stub("torch", source)
    code, out, _ = cli("doctor")
    assert code == 1
    assert named in out
    assert out.endswith("The engine would not start as configured.\n")


def test_an_import_that_hangs(cli, stub):
    stub("torch", "import time; time.sleep(600)")
    outcome = cli("doctor", "--json", "--time-limit", 1)
    assert (outcome.code, outcome.data["ok"]) == (3, None)
    assert "vllm" in outcome.data["versions"]


def test_a_bad_setting(cli, stub, monkeypatch):
    stub("torch", "raise ImportError")
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "bogus")
    assert "'bogus' is not valid" in cli(*PATIENT).data["problems"][0]


def test_packages_out_of_step():
    assert list(misfits({"vllm": "0.35.0+empty", "vllm-ascend": "0.35.0rc1", "torch": "2.13.0"})) == []
    omni, torch = misfits({"vllm": "0.35.0", "vllm-omni": "0.30.0", "torch": "2.13.0+cpu"})
    assert omni == "vllm-omni 0.30.0 is made for vllm 0.30, but vllm is 0.35.0."
    assert "is made for torch 2.14" in torch


def test_a_newer_release_is_named_once(cli, monkeypatch):
    monkeypatch.setitem(releases.NEWEST_TESTED, "vllm", "0.2.0")
    (warning,) = [
        each for each in cli("doctor", "--json", "--time-limit", 1).data["warnings"] if "newer" in each
    ]
    assert "is newer than 0.2.0, the newest that was tested" in warning


def test_an_unknown_name_to_skip_comes_with_all_the_known_ones(cli, monkeypatch):
    monkeypatch.setenv(settings.SKIP_VARIABLE, "windw")
    (problem,) = cli("doctor", "--json", "--time-limit", 300).data["problems"]
    assert "names windw" in problem and problem.endswith("xpu_stock_backend.")


def test_a_patch_that_was_not_checked_in_time_is_no_pass(cli, monkeypatch):
    stated = {
        "starts": True,
        "unavailable": {},
        "default_kernel": "torch",
        "patches": {"late": {"purpose": ""}},
    }
    reply = SimpleNamespace(answers=stated, error=None, timed_out=True)
    monkeypatch.setattr("vllm_attn_plugin.cli.doctor.questions.ask", lambda *arguments: reply)
    assert cli("doctor").code == 3
    stated["patch late"] = True
    assert cli("doctor").code == 0
