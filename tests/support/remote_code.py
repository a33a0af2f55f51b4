"""Checkpoints that bring their own code: transformers' Llama or Mistral, edited."""

import inspect
import json
import re
import shutil
from importlib import import_module

AUTO_MAP = {"AutoModel": "modeling.{0}Model", "AutoModelForCausalLM": "modeling.{0}ForCausalLM"}
SCALES_QUERIES = {
    "scaling=self.scaling,": "scaling=1.0,",
    "        cos, sin = position_embeddings\n": "        query_states = query_states * self.scaling\n"
    "        cos, sin = position_embeddings\n",
    "(q * cos) + (rotate_half(q) * sin)": "cos * q + sin * rotate_half(q)",
}


def source(family, edits):
    """Each edit replaces text that must occur in the family's modeling file."""
    package = f"transformers.models.{family.lower()}"
    text = inspect.getsource(import_module(f"{package}.modeling_{family.lower()}"))
    text = text.replace("from ...", "from transformers.").replace("from .", f"from {package}.")
    text = re.sub(r"^ *@(auto_docstring|use_kernel\w*)(\(.*\))?\n", "", text, flags=re.MULTILINE)
    for old, new in edits.items():
        assert old in text, old
        text = text.replace(old, new)
    return text


def add_code(folder, family, edits, autos=AUTO_MAP):
    """To a folder that has a `config.json`."""
    (folder / "modeling.py").write_text(source(family, edits))
    fields = json.loads((folder / "config.json").read_text())
    fields["auto_map"] = {auto: path.format(family) for auto, path in autos.items()}
    (folder / "config.json").write_text(json.dumps(fields))


def cached_repository(cache, name, commits):
    """A hub's cache in which `name` has these commits, each a folder of files. The last is `main`."""
    repository = cache / f"models--{name.replace('/', '--')}"
    for commit, files in commits.items():
        shutil.copytree(files, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(list(commits)[-1])
