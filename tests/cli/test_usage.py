import os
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
        ("verify --model=", "--model: it is empty"),
        ("verify --stock", "--stock needs a model"),
        ("explain", "model"),
        ("explain /no/such/folder", "/no/such/folder"),
        ("explain tests", "No model config"),
        ("explain any --dtyp3 half", "--dtyp3"),
        ("explain tests --attention-backend PLUGIN_TROCH", "PLUGIN_TROCH"),
        ("explain --dtype half tests", "No model config can be read from 'tests'"),
        ("verify --request a.json", "--request needs a model"),
        ("verify any --request /no/such.json", "/no/such.json"),
        ("verify any --request README.md", "it is not JSON"),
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


@pytest.mark.parametrize("content", [None, "dtype: [half", "half"], ids=["missing", "malformed", "no keys"])
def test_a_bad_config_file_gets_one_line(tmp_path, content):
    pytest.importorskip("vllm")
    file = tmp_path / "flags.yaml"
    if content:
        file.write_text(content)
    # In a process of its own, because vLLM's logger keeps the stream that it first saw.
    command = [sys.executable, "-m", "vllm_attn_plugin.cli", "explain", tmp_path, "--config", file]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "")
    (line,) = run.stderr.splitlines()
    assert str(file) in line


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


def test_off_with_a_model_gets_one_line(cli, monkeypatch):
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "off")
    code, _, err = cli("verify", "--model", "any")
    assert code == 2
    assert "=off" in err and "--stock" in err and err.count("\n") == 1


def test_a_config_field_of_the_wrong_type_is_named_with_its_cause(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "sliding_window": "wide"}')
    code, _, err = cli("verify", "--model", tmp_path)
    assert code == 2
    assert "sliding_window" in err and "'wide'" in err and err.count("\n") == 1


def test_a_full_standard_output_gets_one_line():
    command = [sys.executable, "-m", "vllm_attn_plugin.cli", "doctor", "--time-limit", "1"]
    with open("/dev/full", "w") as full:
        run = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert run.returncode == 2
    assert run.stderr.splitlines()[-1].endswith("No space left on device")
    assert "Traceback" not in run.stderr


def test_an_ascii_standard_output_gets_escapes():
    command = [sys.executable, "-m", "vllm_attn_plugin.cli", "doctor", "--time-limit", "1"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "VLLM_PLUGINS": "caf\u00e9"}
    assert b"caf\\xe9" in subprocess.run(command, capture_output=True, env=environment).stdout
