"""The conformance cases on this machine's device, as a table of feature by kernel."""

from argparse import Namespace
from collections import Counter
from typing import Any

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.catalogue import CASES
from vllm_attn_plugin.cli.machine import chosen_device, device_name, usable_kernel
from vllm_attn_plugin.cli.output import Report, progress, table
from vllm_attn_plugin.cli.verify import bug_report
from vllm_attn_plugin.cli.verify.sweep import Failure, smallest, sweep
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES, dtype_name

# With imports, and a last case that has to compile, this keeps a run under a minute.
QUICK_SECONDS = 35


def run(arguments: Namespace) -> Report:
    bug_report.check_path(arguments.report)
    device = chosen_device(arguments.device)
    causes = {name: get_kernel(name).unavailable(device) for name in settings.KERNEL_NAMES}
    names = [arguments.kernel] if arguments.kernel else [name for name, cause in causes.items() if not cause]
    kernels = [usable_kernel(name, device) for name in names]
    usual = torch.float16 if device.type == "cpu" else torch.bfloat16  # Triton's interpreter lacks bfloat16
    dtypes = list(FLOAT_DTYPES) if arguments.full else [usual]
    progress(f"Verifying {', '.join(names)}...")
    result = sweep(kernels, dtypes, device, None if arguments.full else QUICK_SECONDS)

    data: dict[str, Any] = {
        "device": device_name(device),
        "dtypes": list(map(dtype_name, dtypes)),
        "unavailable": {name: cause for name, cause in causes.items() if cause},
        "features": result.counts,
        "smallest_failure": _described(smallest(result.failures, device)) if result.failures else None,
        "failures": list(map(_described, result.failures)),
    }
    topics = dict.fromkeys(case.topic for case in CASES)
    rows = [(topic, *map(_cell, result.counts[topic].values())) for topic in topics]
    parts = [f"{data['device']}, in {', '.join(data['dtypes'])}", table([("feature", *names), *rows])]
    total = sum((counts for by_kernel in result.counts.values() for counts in by_kernel.values()), Counter())
    summary = f"{total['passed']} cases passed and {total['failed']} failed."
    parts.append(
        summary + f" {total['not run']} were left out to save time: --full runs them." * ("not run" in total)
    )
    if failure := data["smallest_failure"]:
        parts.append(
            "The smallest failing case, on {kernel} in {dtype}:\n  {case}\n  {fault}".format(**failure)
        )
    ok = False if result.failures else (total["passed"] > 0 or None)
    return bug_report.filed(Report(data, "\n\n".join(parts), ok), arguments.report)


def _cell(counts: Counter) -> str:
    ran, accepted = counts["passed"] + counts["failed"], counts.total() - counts["refused"]
    if counts["failed"]:
        return f"FAILED {counts['failed']}/{ran}"
    if not ran:
        return "not run" if accepted else "falls back"
    return f"ok {ran}/{accepted}" + f", {counts['refused']} fall back" * ("refused" in counts)


def _described(failure: Failure) -> dict[str, str]:
    kernel, dtype, case, fault = failure
    return {"kernel": kernel.name, "dtype": dtype_name(dtype), "case": repr(case), "fault": fault}
