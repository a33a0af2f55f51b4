"""Gathers what `doctor` reports, and decides whether the engine would start."""

import os
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.cli.doctor import plugins, questions
from vllm_attn_plugin.cli.doctor.questions import Reply
from vllm_attn_plugin.cli.output import Report, progress, table
from vllm_attn_plugin.cli.packages import installed_versions, misfits

_SHOWN = (*settings.VARIABLES, "VLLM_PLUGINS")


def run(arguments: Namespace) -> Report:
    progress("Importing torch and vLLM...")
    with ThreadPoolExecutor() as pool:
        asked = [
            pool.submit(questions.ask, question, arguments.time_limit)
            for question in (questions.kernels, questions.engine)
        ]
    kernels, engine = (future.result() for future in asked)
    versions = installed_versions()
    problems, warnings = list(_problems(kernels, engine)), list(_warnings(versions))
    try:
        settings.validate()
    except ValueError as error:  # the engine question met the same error, so list it once
        problems, selects = [str(error), *(each for each in problems if str(error) not in each)], "nothing"
    else:
        selects, unavailable = _selection(kernels, engine)
        (problems if settings.strict() else warnings).extend(unavailable)
        problems += plugins.obstacles() if settings.backend() != settings.OFF else ()

    decided = "starts" in engine.answers and "unavailable" in kernels.answers
    decided &= all(f"patch {name}" in engine.answers for name in engine.answers.get("patches", ()))
    if not decided and (engine.timed_out or kernels.timed_out):
        warnings.append(f"Importing took over {arguments.time_limit} s. Try again, or raise --time-limit.")
    data = {
        "versions": versions,
        "devices": kernels.answers.get("devices", []),
        "kernels": {
            name: {"available": cause is None, "cause": cause}
            for name, cause in kernels.answers.get("unavailable", {}).items()
        },
        "settings": {name: os.environ.get(name) for name in _SHOWN},
        "selects": selects,
        "platform": engine.answers.get("platform"),
        "other_platform_plugins": plugins.other_platform_plugins(),
        "patches": {
            name: {"active": engine.answers.get(f"patch {name}"), **stated}
            for name, stated in engine.answers.get("patches", {}).items()
        },
        "warnings": warnings,
        "problems": problems,
    }
    ok = False if problems else (decided or None)
    return Report(data, _text(data, ok), ok)


def _problems(kernels: Reply, engine: Reply) -> Iterator[str]:
    if kernels.error:
        yield f"torch is not usable: {kernels.error}"
    if engine.error and engine.error != kernels.error:
        yield f"vLLM would not start: {engine.error}"


def _warnings(versions: dict[str, str]) -> Iterator[str]:
    yield from misfits(versions)
    if notice := releases.notice(*releases.NEWEST_TESTED):
        yield notice
    if os.environ.get(settings.RETIRED_VARIABLE):
        yield settings.RETIRED_VARIABLE_ADVICE


def _selection(kernels: Reply, engine: Reply) -> tuple[str, list[str]]:
    """What the settings select, and the complaint if that is not what they ask for."""
    name, causes = settings.backend(), kernels.answers.get("unavailable")
    if name == settings.OFF or any(plugins.obstacles()):
        return "vLLM's own backends, with no patch", []
    if causes is None:
        return "unknown", []
    complaints = []
    if name != settings.AUTO:
        if causes[name] is None:
            return f"the {name} kernel, for every dense layer", []
        complaints = [
            f"{settings.BACKEND_VARIABLE}={name} asks for a kernel that is unavailable: {causes[name]}."
        ]
    default = kernels.answers["default_kernel"]
    if "auto_serves" not in engine.answers:
        return f"the {default} kernel, for attention()", complaints
    if not engine.answers["auto_serves"]:
        return "this platform's own backends, with our patches", complaints
    if engine.answers["device_type"] == "cpu":
        return f"the {default} kernel, as this host has no accelerator", complaints
    return (
        f"the {default} kernel, for models that the stock backend fails (see `vllm-attn explain`)",
        complaints,
    )


def _text(data: dict[str, Any], ok: bool | None) -> str:
    states = {True: "active", False: "not needed", None: "not checked in time"}
    sections = {
        "Versions": list(data["versions"].items()),
        "Devices": [(device,) for device in data["devices"]],
        "Kernels": [
            (name, f"unavailable: {kernel['cause']}" if kernel["cause"] else "available")
            for name, kernel in data["kernels"].items()
        ],
        "Settings": [
            *((name, "unset" if value is None else repr(value)) for name, value in data["settings"].items()),
            ("they select", data["selects"]),
        ],
        "Platform": [
            ("active", data["platform"] or "unknown"),
            ("other platform plugins", ", ".join(data["other_platform_plugins"]) or "none"),
        ],
        "Patches": [
            (name, states[each["active"]], each["purpose"]) for name, each in data["patches"].items()
        ],
        "Warnings": [(warning,) for warning in data["warnings"]],
        "Problems": [(problem,) for problem in data["problems"]],
    }
    verdict = {
        True: "The engine would start.",
        False: "The engine would not start as configured.",
        None: "Could not tell in time whether the engine would start.",
    }[ok]
    return "\n\n".join(
        [*(f"{title}\n{table(rows, '  ')}" for title, rows in sections.items() if rows), verdict]
    )
