"""Draws the performance page's chart: `python tools/docs/chart.py BENCH.json docs/performance.svg`.

The input is the output of `vllm-attn bench --json`. It needs matplotlib.
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

WORKLOADS = ("one-image", "many-images", "window-images", "window-128", "causal")
COLOURS = {
    "triton (ours)": "#0072b2",
    "FlexAttention": "#e69f00",
    "vLLM Triton": "#cc79a7",
}


def main(source: str, target: str) -> None:
    run = json.loads(Path(source).read_text())
    results = {result["workload"]: result for result in run["results"]}
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fixed"}
    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    for place, (name, colour) in enumerate(COLOURS.items()):
        times = [
            next((peer["ms"] for peer in results[each]["peers"] if peer["name"] == name), results[each]["ms"])
            for each in WORKLOADS
        ]
        rows = [row + 0.27 * (place - 1) for row in range(len(WORKLOADS))]
        axes.bar_label(
            axes.barh(rows, times, 0.26, color=colour, label=name), fmt="%.3g", padding=2, fontsize=8
        )
    axes.set(xscale="log", xlim=(0.03, 200), xlabel="ms per layer (log scale; shorter is better)")
    axes.set_title(run["device"].partition("(")[2].rstrip(")"))
    axes.set_yticks(range(len(WORKLOADS)), WORKLOADS)
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
