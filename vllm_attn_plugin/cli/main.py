"""The `vllm-attn` command. Nothing heavy is imported until a subcommand needs it."""

import json
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any, NoReturn

from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.output import Report, UsageError, one_line
from vllm_attn_plugin.cli.packages import installed_versions

# The exit code for each value of `Report.ok`.
EXIT_CODES = {True: 0, False: 1, None: 3}
USAGE_EXIT_CODE, INTERRUPTED_EXIT_CODE = 2, 130


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parse(argv)
        with _stdout_to_stderr():
            report = _run(arguments)
    except UsageError as error:
        print(f"vllm-attn: {error}", file=sys.stderr)
        return USAGE_EXIT_CODE
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_CODE
    text = json.dumps({"ok": report.ok} | report.data, indent=2) if arguments.json else report.text
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python must not flush to it again
        if not isinstance(error, BrokenPipeError):  # a closed pipe only means that its reader has seen enough
            print(f"vllm-attn: The result cannot be written to standard output: {error}", file=sys.stderr)
            return USAGE_EXIT_CODE
    return EXIT_CODES[report.ok]


def _run(arguments: Namespace) -> Report:
    if arguments.command != "doctor":  # doctor reports these two faults in its own way
        try:
            settings.validate()
        except ValueError as error:
            raise UsageError(error) from error
        try:
            import_module("torch")
        except Exception as error:
            raise UsageError(f"This needs torch, which cannot be imported: {one_line(error)}") from error
    module = "verify.model" if arguments.command == "verify" and arguments.serve_line else arguments.module
    return import_module(f"vllm_attn_plugin.cli.{module}").run(arguments)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for our result: vLLM, its workers and vendors' libraries all log to it."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = _Parser(
        prog="vllm-attn",
        description="Check, explain and time vllm-attn-plugin on this machine.",
        epilog="Exit codes: 0 all is well, 1 a problem was found, 2 bad usage, 3 something was not run.",
    )
    version = installed_versions().get("vllm-attn-plugin", "(not installed)")
    parser.add_argument("--version", action="version", version=f"vllm-attn {version}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=_Parser)

    def command(name: str, module: str, summary: str, **options: Any) -> ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **options)
        added.add_argument("--json", action="store_true", help="print JSON instead of text")
        added.set_defaults(module=module)
        return added

    def add_seconds(to: ArgumentParser, flag: str, default: int | None, purpose: str) -> None:
        to.add_argument(flag, type=_seconds, default=default, metavar="SECONDS", help=purpose)

    doctor = command("doctor", "doctor.command", "say whether the engine would start, and with which kernel")
    add_seconds(doctor, "--time-limit", 14, "stop waiting for imports after this long (default: 14)")

    serve_line = "MODEL may come with any flags of `vllm serve`, or be named in its --config file."
    verify = command(
        "verify",
        "verify.command",
        "compare a model's attention with transformers, or with no model this device's kernels",
        epilog=serve_line,
        usage="%(prog)s [MODEL] [options] [vLLM's flags]",
    )
    verify.add_argument(
        "--request",
        action="append",
        default=[],
        metavar="FILE",
        help="compare on this body of an HTTP request",
    )
    verify.add_argument("--with-prompts", action="store_true", help="put the requests' tokens in the report")
    verify.add_argument("--stock", action="store_true", help="with a model: mend and replace nothing")
    verify.add_argument(
        "--full", action="store_true", help="run the cases in every dtype, not only the usual"
    )
    add_seconds(verify, "--time-limit", None, "start no case after this long (default: run them all)")
    verify.add_argument("--report", metavar="FILE", help="write the report here, even if all is well")

    explain = command(
        "explain",
        "explain.command",
        "draw a model's rules, and name its kernels",
        epilog=serve_line,
        usage="%(prog)s MODEL [options] [vLLM's flags]",
    )
    for each in (verify, explain):
        each.add_argument("--model", type=_named, help="a model's name or folder, in place of MODEL")
    explain.add_argument(
        "--platform",
        type=_platform,
        choices=settings.PLATFORMS,
        help="answer for this platform, which this host need not be (default: this host's)",
    )

    bench = command("bench", "bench.command", "time our kernel beside the peers that are present")
    bench.add_argument(
        "workloads", nargs="*", help="names or patterns such as 'short-*' (default: all that fit)"
    )
    bench.add_argument("--list", action="store_true", help="name the workloads")
    bench.add_argument("--memory", action="store_true", help="instead, check that memory grows linearly")
    add_seconds(bench, "--peer-time-limit", 100, "skip a peer that takes longer to get ready (default: 100)")

    for each, default in ((verify, "all that are available"), (bench, "the device's own")):
        names = settings.KERNEL_NAMES
        each.add_argument("--kernel", type=_word, choices=names, help=f"default: {default}")
        each.add_argument("--device", help="such as cpu, npu:1 or xpu (default: the accelerator, if any)")

    arguments, others = parser.parse_known_args(argv)
    if arguments.command not in ("verify", "explain"):
        if others:
            commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(others)}")
        return arguments
    pasted = next((count for count in (2, 1) if others[:count] == ["vllm", "serve"][-count:]), 0)
    arguments.serve_line = [*filter(None, [arguments.model]), *others[pasted:]]
    if not arguments.serve_line:
        needy = [name for name in ("stock", "request", "with_prompts") if getattr(arguments, name, None)]
        if needy or arguments.command == "explain":
            subject = f"--{needy[0].replace('_', '-')}" if needy else "explain"
            commands.choices[arguments.command].error(f"{subject} needs a model")
    return arguments


def _named(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("it is empty, but must name a model or a folder")
    return text


def _word(text: str) -> str:
    return text.strip().lower()


def _platform(text: str) -> str:
    return {"npu": "ascend", "gpu": "cuda"}.get(_word(text), _word(text))


def _seconds(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) <= 86_400:
        raise ArgumentTypeError(f"{text!r} is not a whole number of seconds from 1 to 86400")
    return int(text)
