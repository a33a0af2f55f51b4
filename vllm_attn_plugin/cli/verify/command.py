"""Runs the conformance cases on this machine's device, and shows a table of feature by kernel."""

from argparse import Namespace
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.machine import chosen_device, device_name, usable_kernel
from vllm_attn_plugin.cli.output import Report, progress, table
from vllm_attn_plugin.cli.verify import bug_report
from vllm_attn_plugin.cli.verify.conformance import CaseResult, smallest, sweep, topics
from vllm_attn_plugin.kernels.liveness import DeviceLostError
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES, dtype_name


def run(arguments: Namespace) -> Report:
    bug_report.check_path(arguments.report)
    device = chosen_device(arguments.device)
    causes = {name: get_kernel(name).unavailable(device) for name in settings.KERNEL_NAMES}
    names = [arguments.kernel] if arguments.kernel else [name for name, cause in causes.items() if not cause]
    kernels = [usable_kernel(name, device) for name in names]
    usual = torch.float16 if device.type == "cpu" else torch.bfloat16  # Triton's interpreter lacks bfloat16
    dtypes = list(FLOAT_DTYPES) if arguments.full else [usual]
    progress(f"Verifying {', '.join(names)}...")
    try:
        result = sweep(kernels, dtypes, device, arguments.time_limit)
        failure: Any = (
            _described(smallest(result.failures, device))
            if result.failures
            else next(iter(result.latent_failures), None)
        )
    except DeviceLostError as error:
        return bug_report.filed(Report({"error": str(error)}, str(error), ok=False), arguments.report)

    data: dict[str, Any] = {
        "device": device_name(device),
        "dtypes": list(map(dtype_name, dtypes)),
        "unavailable": {name: cause for name, cause in causes.items() if cause},
        "features": result.counts,
        "smallest_failure": failure,
        "failures": [*map(_described, result.failures), *result.latent_failures],
    }
    rows = [(topic, *map(_cell, result.counts[topic].values())) for topic in topics()]
    parts = [f"{data['device']}, in {', '.join(data['dtypes'])}", table([("feature", *names), *rows])]
    total = sum((counts for by_kernel in result.counts.values() for counts in by_kernel.values()), Counter())
    summary = f"{total['passed']} cases passed and {total['failed']} failed."
    parts.append(
        summary + f" {total['not run']} were not run, for want of time or memory." * ("not run" in total)
    )
    missed = [] if arguments.kernel else [name for name in _wanted(device) if causes[name]]
    parts += [f"The {name} kernel was not run, since it is unavailable: {causes[name]}." for name in missed]
    if failure:
        parts.append(
            "The smallest failing case, on {kernel} in {dtype}:\n  {case}\n  {fault}".format(**failure)
        )
    ok = False if failure else None if missed or total["not run"] or not total["passed"] else True
    return bug_report.filed(Report(data, "\n\n".join(parts), ok), arguments.report)


def _wanted(device: torch.device) -> list[str]:
    """The kernel that would serve here if it were available, as a list of at most one name."""
    if (name := settings.backend()) in settings.KERNEL_NAMES:
        return [name]
    return [name for name in settings.KERNEL_NAMES if device.type in get_kernel(name).default_on][:1]


def _cell(counts: Counter) -> str:
    ran, accepted = counts["passed"] + counts["failed"], counts.total() - counts["refused"]
    if counts["failed"]:
        return f"FAILED {counts['failed']}/{ran}"
    if not ran:
        return "not run" if accepted else "falls back"
    verdict = f"ok {ran}/{accepted}" if ran == accepted else f"only {ran}/{accepted} run"
    return verdict + f", {counts['refused']} fall back" * ("refused" in counts)


def _described(failure: CaseResult) -> dict[str, str | None]:
    kernel, dtype, case, _, fault = failure
    text = repr(replace(case, batch=case.batch[:8])) + f", and {len(case.batch) - 8} more sequences" * (
        len(case.batch) > 8
    )
    return {"kernel": kernel.name, "dtype": dtype_name(dtype), "case": text, "fault": fault}
