"""The manual stays true to the code."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("script", ["tools/docs/support_table.py", "tools/docs/patch_table.py"])
def test_generated_tables_are_current(script):
    tool = runpy.run_path(str(ROOT / script))
    assert tool["PAGE"].read_text() == tool["updated_page"](), f"Run python {script}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", ["README.md", "docs/reference/api.md"])
def test_examples_run(page):
    examples = re.findall(r"```python\n(import torch.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, scope := {})
        assert scope["out"].shape == scope["query"].shape
