"""The file to attach to a bug."""

import json
from pathlib import Path
from tempfile import mkstemp

from vllm_attn_plugin.cli.output import Report, UsageError, progress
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
