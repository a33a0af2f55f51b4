"""Writes the table in `docs/reference/patches.md` from the patches' declarations. It needs vLLM."""

import re
from pathlib import Path

from vllm_attn_plugin.entry_points import PATCH_PACKAGES
from vllm_attn_plugin.patching.registry import patches_in

PAGE = Path(__file__).parents[2] / "docs/reference/patches.md"


def updated_page() -> str:
    rows = [("Patch", "With it", "Without it", "Applies", "Can go"), ("---",) * 5]
    for package in PATCH_PACKAGES:
        rows += [(f"`{it.name}`", it.purpose, it.reason, it.scope, it.exit) for it in patches_in(package)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?<=start -->\n).*(?=<!-- generated: end)", lambda _: table, PAGE.read_text(), flags=re.S)


if __name__ == "__main__":
    PAGE.write_text(updated_page())
