import subprocess
import sys

import pytest

from vllm_attn_plugin import settings


@pytest.mark.parametrize(
    ("text", "choice"), [("", "auto"), ("  ", "auto"), (" Torch\n", "torch"), ("OFF", "off")]
)
def test_case_and_padding_are_ignored(text, choice, monkeypatch):
    monkeypatch.setenv(settings.BACKEND_VARIABLE, text)
    assert settings.backend() == choice


def test_an_unknown_backend_lists_the_valid_ones(monkeypatch):
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "bogus")
    with pytest.raises(ValueError, match=r"BACKEND='bogus'.*auto, off, ascend, xpu, triton, torch, ipex"):
        settings.validate()


@pytest.mark.parametrize(
    ("variable", "read", "default"),
    [
        (settings.STRICT_VARIABLE, settings.strict, False),
        (settings.SELF_CHECK_VARIABLE, settings.self_check, True),
    ],
)
def test_switches(variable, read, default, monkeypatch):
    for text, value in (("", default), ("1", True), (" True ", True), ("0", False), ("OFF", False)):
        monkeypatch.setenv(variable, text)
        assert read() is value
    monkeypatch.setenv(variable, "2")
    with pytest.raises(ValueError, match=f"{variable}='2'.*Use 1 or 0"):
        settings.validate()


def test_loading_the_entry_points_imports_neither_torch_nor_a_host():
    script = """
import sys
from importlib.metadata import distribution
points = [point.load() for point in distribution("vllm-attn-plugin").entry_points]
print(len(points), sorted({"torch", "vllm", "vllm_omni", "triton"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "4 []"
