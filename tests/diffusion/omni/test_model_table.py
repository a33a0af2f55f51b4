"""The table of models stays complete."""

import re
import sys
from importlib import metadata
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/reference/diffusion-models.md"


def test_each_model_that_imports_the_attention_layer_has_a_row(omni):
    root = Path(sys.modules["vllm_omni"].__file__).parent
    callers = {
        path.relative_to(models).parts[0]
        for models in (root / "diffusion" / "models", root / "model_executor" / "models")
        for path in models.rglob("*.py")
        if "diffusion.attention.layer import" in path.read_text()
    }
    page = PAGE.read_text()
    if metadata.version("vllm-omni").startswith("0.30."):
        page = page.partition("## From 0.32")[0]
    assert set(re.findall(r"^\| `(\w+)`", page, re.MULTILINE)) == callers
