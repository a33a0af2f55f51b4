"""Runs every architecture that vLLM and transformers share in the real engine, against transformers."""

import argparse
import os
import sys
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

from tools.sweep import results

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ATTN_PLUGIN_SELF_CHECK": "0",  # each case checks the kernel more closely
    "OMP_NUM_THREADS": "1",  # a thread pool does not survive a fork
    "TORCHDYNAMO_DISABLE": "1",  # tracing the sampler takes longer than the rest of a case
}
SLICE = [
    *(
        "Qwen3ForCausalLM",
        "MistralForCausalLM",
        "GptOssForCausalLM",
        "Llama4ForCausalLM",
        "HrmTextForCausalLM",
    ),
    *("MiMoV2FlashForCausalLM", "Gemma2ForCausalLM", "BloomForCausalLM", "ModernBertModel", "*:images"),
]


def parse():
    parser = argparse.ArgumentParser("python -m tools.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'Qwen3*' or '*:not_causal'")
    parser.add_argument("--slice", action="store_true", help="only some architectures, one of each sort")
    parser.add_argument("--folder", type=Path, default=Path("build/sweep"), help="for results and logs")
    parser.add_argument("--again", nargs="*", metavar="STATUS", help="repeat finished cases, or some of them")
    parser.add_argument("--page", type=Path, help="write the docs page here")
    return parser.parse_args()


def selected(patterns):
    from tools.sweep import cases

    patterns = [pattern if ":" in pattern else f"{pattern}:*" for pattern in patterns]
    for architecture, task in cases.architectures().items():
        if any(fnmatch(architecture, pattern.partition(":")[0]) for pattern in patterns):
            for case in cases.cases_of(architecture, task):
                if any(fnmatch(case.name, pattern) for pattern in patterns):
                    yield case


def main():
    arguments = parse()
    os.environ.update(ENVIRONMENT)
    from tools.sweep import isolation

    isolation.preload()
    (logs := arguments.folder / "logs").mkdir(parents=True, exist_ok=True)
    done, finished = results.load(path := arguments.folder / "results.jsonl"), []
    repeated = () if arguments.again is None else arguments.again or results.STATUSES
    for case in selected(SLICE if arguments.slice else arguments.patterns):
        default = done.get(f"{case.architecture}:default")
        if case.needs_default and default and default.status == "not run":
            continue
        if case.name not in done or done[case.name].status in repeated:
            done[case.name] = isolation.run_case(case, logs / f"{case.name}.log")
            results.append(path, done[case.name])
            print(done[case.name], flush=True)
        finished.append(done[case.name])
    if not finished:
        return f"No case matches {' '.join(arguments.patterns)}."
    print(", ".join(f"{count} {status}" for status, count in Counter(r.status for r in finished).items()))
    if arguments.page:
        from tools.sweep.page import render

        arguments.page.write_text(render(finished))
    failed = [str(result) for result in finished if result.status in results.FAILURES]
    return "\n".join(["Failed:", *failed]) if failed else 0


if __name__ == "__main__":
    sys.exit(main())
