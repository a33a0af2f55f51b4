"""Rules of the source's layout that no linter checks."""

import re
from collections import Counter
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest

from vllm_attn_plugin.entry_points import PATCH_PACKAGES

SOURCE = Path(__file__).parents[1] / "vllm_attn_plugin"


@pytest.mark.parametrize("name", PATCH_PACKAGES)
def test_every_patch_has_its_place_in_the_order(name):
    package = import_module(name)
    assert sorted(package.ORDER) == [
        module.name for module in iter_modules(package.__path__) if not module.ispkg
    ]


def test_no_two_classes_share_a_name():
    text = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    counts = Counter(re.findall(r"^class ([A-Z]\w*)", text, re.MULTILINE))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_engine_does_not_reach_a_platform_through_a_string():
    """The import linter would not see that."""
    files = (SOURCE / "engine").rglob("*.py")
    assert [path.name for path in files if "vllm_attn_plugin.platforms" in path.read_text()] == []
