"""The file to attach to a bug."""

import json
import os
import re
from dataclasses import is_dataclass
from pathlib import Path
from tempfile import mkstemp
from typing import Any

from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.output import SECRET, Report, UsageError, progress
from vllm_attn_plugin.cli.packages import installed_versions


def check_path(path: str | None) -> None:
    """Reject a `--report` path that names no file in a folder. Call it first, so a typo wastes no work."""
    if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
        raise UsageError(f"--report {path!r} must name a file in a folder that exists.")


def filed(report: Report, path: str | None) -> Report:
    """`report` with the installed versions. It is written out if the user asked, or if anything failed."""
    report = report._replace(data=report.data | {"versions": installed_versions()})
    if path is None and report.ok is not False:
        return report
    try:
        path = path or mkstemp(prefix="vllm-attn-report-", suffix=".json")[1]
        Path(path).write_text(json.dumps({"ok": report.ok} | report.data, indent=2))
    except OSError as error:  # the result itself must still be shown
        progress(f"The report could not be written: {error}. Use --json instead.")
        return report._replace(ok=False)
    return Report(
        report.data | {"report": path}, f"{report.text}\n\nThe report to attach to a bug is {path}", report.ok
    )


def reproduction(engine: Any) -> dict[str, Any]:
    """The engine's options that are not at their defaults, and the plugin's settings.

    No secret is among them.
    """
    defaults = vars(type(engine)(engine.model))
    options = {name: value for name, value in vars(engine).items() if value != defaults.get(name)}
    variables = {name: os.environ[name] for name in settings.VARIABLES if name in os.environ}
    return {"options": _without_secrets(options), "settings": variables}


def _without_secrets(value: Any) -> Any:
    if is_dataclass(value):
        value = {name: each for name, each in vars(value).items() if not name.startswith("_")}
    if isinstance(value, dict):
        return {
            str(name): "***" if SECRET.search(str(name)) else _without_secrets(each)
            for name, each in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(_without_secrets, value))
    return (
        value
        if isinstance(value, bool | int | float | None)
        else re.sub(r"://[^/\s]*@", "://***@", str(value))
    )
