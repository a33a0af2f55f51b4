import subprocess
import sys

import pytest

from vllm_attn_plugin import settings


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("", "command"),
        ("docter", "'docter'"),
        ("doctor --jsn", "--jsn"),
        ("doctor --time-limit soon", "'soon'"),
        ("verify --kernel tirton", "'tirton'"),
        ("verify --kernel ascend", "torch_npu"),
        ("verify --device gpu", "'gpu'"),
        ("verify --dtype float16", "--dtype"),
        ("verify --report /no/such/folder/report.json", "/no/such/folder"),
        ("verify --model /no/such/folder", "/no/such/folder"),
        ("verify --model any --full", "--full"),
        ("explain", "model"),
        ("explain /no/such/folder", "/no/such/folder"),
        ("explain tests", "No model config"),
        ("explain any --dtyp3 half", "--dtyp3"),
        ("explain tests --attention-backend PLUGIN_TROCH", "PLUGIN_TROCH"),
        ("explain tests --config nope.yaml", "nope.yaml"),
        ("explain --dtype half tests", "must come before"),
        ("verify --device meta", "'meta'"),
        ("bench one-imag", "'one-imag'"),
    ],
)
def test_a_mistake_gets_one_line(cli, command, named):
    code, out, err = cli(*command.split())
    assert (code, out) == (2, "")
    (line,) = err.splitlines()
    assert line.startswith("vllm-attn: ")
    assert named in line


def test_a_bad_variable_gets_one_line(cli, monkeypatch):
    monkeypatch.setenv(settings.STRICT_VARIABLE, "maybe")
    assert cli("verify") == (
        2,
        "",
        f"vllm-attn: {settings.STRICT_VARIABLE}='maybe' is not valid. Use 1 or 0.\n",
    )


@pytest.mark.parametrize(("flag", "start"), [("--version", "vllm-attn 0."), ("--help", "usage: vllm-attn")])
def test_version_and_help(cli, capsys, flag, start):
    with pytest.raises(SystemExit, match="0"):
        cli(flag)
    assert capsys.readouterr().out.startswith(start)


def test_a_closed_pipe_ends_quietly():
    command = [sys.executable, "-m", "vllm_attn_plugin.cli", "bench", "--list"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
