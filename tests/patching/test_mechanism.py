"""How patches are installed: lazily, once, in every process, and loudly."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from types import SimpleNamespace

import pytest

from tests.support import checkpoints
from tests.support.layers import unpatch
from vllm_attn_plugin.entry_points import register
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import PatchError, wrap

SCHEDULER_PATCHES = 3  # those that wrap its constructor
MODELS = ("vllm.model_executor.models.diffusion_gemma", "vllm.models.deepseek_v41")
STATED = dict.fromkeys(("purpose", "reason", "scope", "exit"), "")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Writes a module that nothing has imported, and returns a patch that adds one to its `answer`."""
    package = f"host_{tmp_path.name}"
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / package).mkdir()

    def edit(module):
        wrap(module, "answer", lambda answer, question: answer(question) + 1, ["question"])

    def write(source, needed=lambda module: True):
        if source:
            (tmp_path / package / "model.py").write_text(source)
        name = f"{package}.model"
        return SimpleNamespace(
            name=name, patch=Patch("one_more", **STATED, edits={name: edit}, needed=needed)
        )

    return write


def test_a_patch_waits_for_the_import_and_applies_once(host):
    model = host("def answer(question): return 41", lambda module: module.answer("") == 41)
    model.patch.install()
    model.patch.install()
    assert model.name not in sys.modules
    assert model.patch.is_active()
    model.patch.install()
    assert import_module(model.name).answer("") == 42


def test_a_host_without_the_fault_is_left_alone(host):
    model = host("def answer(question): return 42", lambda module: module.answer("") == 41)
    model.patch.install()
    assert import_module(model.name).answer("") == 42
    assert not model.patch.is_active()


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def answer(riddle): pass", "answer: it no longer takes question"),
        ("def reply(question): pass", "answer: it no longer exists"),
        (None, "model: it no longer exists"),
    ],
)
def test_a_changed_target_fails_loudly(host, source, complaint):
    model = host(source)
    with pytest.raises(PatchError, match=complaint):
        model.patch.install()
        import_module(model.name)
    assert model.name not in sys.modules


def test_a_lost_module_stops_only_the_model_that_needs_it(configure, monkeypatch):
    from vllm_attn_plugin.engine.patches.fixes.diffusion_gemma_eager import PATCH

    monkeypatch.setattr(PATCH, "edits", {"vllm.model_executor.models.moved_away": None})
    register()
    assert not PATCH.is_active()
    configure(checkpoints.GEMMA4)
    with pytest.raises(PatchError, match="moved_away: it no longer exists"):
        configure(checkpoints.DIFFUSION_GEMMA)


def test_a_patch_reaches_under_another_plugins_subclass(monkeypatch):
    """vllm-ascend replaces the scheduler, but the engine's other schedulers still derive from the first."""
    from vllm.v1.core.sched import scheduler

    stock = scheduler.Scheduler
    unpatch(monkeypatch, stock, "__init__")
    monkeypatch.setattr(scheduler, "Scheduler", type("Theirs", (stock,), {}))
    register()
    assert len(stock.__init__._vllm_attn_plugin_wrappers) == SCHEDULER_PATCHES


def test_loading_the_plugin_again_changes_nothing():
    from vllm.v1.core.sched.scheduler import Scheduler

    before = dict(vars(Scheduler))
    register()
    assert dict(vars(Scheduler)) == before


def start_like_a_worker(pickled_backend):
    from vllm.plugins import load_general_plugins

    backend = pickle.loads(pickled_backend)
    load_general_plugins()
    imported = [name for name in MODELS if name in sys.modules]

    from vllm.transformers_utils.configs.deepseek_v41 import DeepseekV41Config
    from vllm.v1.core.sched.scheduler import Scheduler

    config = DeepseekV41Config(vision_config={"num_hidden_layers": 1})
    wrappers = Scheduler.__init__._vllm_attn_plugin_wrappers
    return backend.get_class().get_name(), imported, getattr(config, "is_mm_prefix_lm", False), len(wrappers)


def test_a_spawned_worker_gets_the_backend_and_the_patches_but_no_model(monkeypatch):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    monkeypatch.setenv("VLLM_PLUGINS", "vllm_attn_plugin")
    backend = pickle.dumps(AttentionBackendEnum["PLUGIN_TORCH"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        assert worker.submit(start_like_a_worker, backend).result() == (
            "PLUGIN_TORCH",
            [],
            False,
            SCHEDULER_PATCHES,
        )
