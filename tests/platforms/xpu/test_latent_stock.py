"""Our kernel behind the signatures of vLLM's own, which run here under Triton's interpreter."""

import inspect
import json
import subprocess
import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm")

from tests.support.layers import on_real_triton
from vllm_attn_plugin.checks.latent_shape import LatentShape
from vllm_attn_plugin.engine.layers import BuiltLayer, Selection
from vllm_attn_plugin.kernels.latent import in_torch
from vllm_attn_plugin.models.spec import MaskRule
from vllm_attn_plugin.platforms.xpu import latent_choice, latent_stock
from vllm_attn_plugin.visibility.latent import LatentRule

CPU = torch.device("cpu")
shape = partial(LatentShape, rows=2, keys=64, heads=16, context=512, dtype=torch.float16)


@pytest.mark.parametrize("seam", latent_stock.SEAMS, ids=lambda seam: f"{seam.module[-10:]}.{seam.name}")
def test_ours_takes_each_argument_that_vllm_passes(seam):
    theirs, ours = (list(inspect.signature(each).parameters) for each in (seam.theirs, seam.ours))
    if seam is latent_stock.MLA:  # eleven by position, and the rest by name. MLA has no soft cap
        theirs, ours = [name for name in theirs[11:] if name != "logit_cap"], ours[11:]
    assert ours[1 : len(theirs) + 1] == theirs


@pytest.mark.parametrize(
    ("seam", "sample"),
    [
        (latent_stock.MLA, shape("mla", keys=128)),
        (latent_stock.LISTS, shape("sparse", filled=0.6)),
        (latent_stock.V4_PROMPTS, shape("v4", sequence_rows=2)),
        (latent_stock.V4_DECODES, shape("v4", packed=True, filled=0.6)),
    ],
    ids=["MLA", "lists", "V4's prompts", "V4's decodes"],
)
def test_ours_passes_its_self_check_there(seam, sample, monkeypatch):
    monkeypatch.setattr(import_module(latent_stock.MLA.module), "triton", import_module("triton"))
    assert latent_choice._fault(seam, sample, CPU) is None
    monkeypatch.setattr(latent_stock, "_attend", lambda call: in_torch.attend(call) + 0.1)
    assert "failed its self-check" in latent_choice._fault(seam, sample, CPU)


def test_ours_agrees_with_vllms_sparse_kernel():
    theirs = on_real_triton("vllm.v1.attention.ops.xpu_mla_sparse").triton_bf16_mla_sparse_interface
    call = shape("sparse", filled=0.6).call(CPU)
    ours = partial(latent_stock.ours_as_sparse, None)
    torch.testing.assert_close(
        *(latent_stock.sparse(call, each)() for each in (ours, theirs)), atol=1e-2, rtol=0
    )


@pytest.fixture
def chosen(monkeypatch):
    """The selection for one sparse layer with this many blocks, given each kernel's time."""

    def choose(blocks, ours, theirs):
        spec = SimpleNamespace(latent=LatentRule(64), num_heads=16, dtype=torch.float16, mask=MaskRule())
        built = BuiltLayer(id=None, unmended=spec, asked=spec, spec=spec, selection=Selection(None, ""))
        state = SimpleNamespace(
            layers={"layer": built}, policy=SimpleNamespace(unavailable=lambda name: None)
        )
        backend = import_module(latent_stock.LISTS.module).XPUMLASparseBackend
        layer = SimpleNamespace(attn_backend=backend, kv_cache=torch.empty(blocks, 64, 576, device="meta"))
        config = SimpleNamespace(
            compilation_config=SimpleNamespace(static_forward_context={"layer": layer}),
            parallel_config=SimpleNamespace(decode_context_parallel_size=1),
            scheduler_config=SimpleNamespace(max_num_seqs=1),
        )
        times, installed = iter([ours, theirs] * 2), []
        monkeypatch.setattr(latent_choice, "state_of", lambda config: state)
        monkeypatch.setattr(latent_choice, "select_model", lambda config: Selection(None, ""))
        monkeypatch.setattr(latent_choice, "_ms", lambda call, device: next(times))
        monkeypatch.setattr(latent_choice, "install", installed.append)
        latent_choice.choose_kernels(config, CPU)
        assert bool(installed) == bool(state.layers["layer"].selection.kernel)
        return state.layers["layer"].selection

    return choose


def test_ours_serves_only_if_it_is_clearly_faster(chosen):
    assert chosen(100, ours=1.0, theirs=1.1).kernel is None
    assert "1 ms against vLLM's 1.2 for 1 rows" in chosen(100, ours=1.0, theirs=1.2).reason


def test_past_4_gib_ours_serves_though_it_is_slower_and_a_wrong_one_is_refused(chosen, monkeypatch):
    assert chosen(58254, ours=9, theirs=1).kernel is None
    assert "wrap" in chosen(58255, ours=9, theirs=1).reason
    monkeypatch.setattr(latent_stock, "_attend", lambda call: in_torch.attend(call) * 2)
    assert chosen(100, ours=1, theirs=9).kernel is None
    with pytest.raises(RuntimeError, match="Lower --kv-cache-memory-bytes"):
        chosen(58255, ours=1, theirs=9)


def test_xpus_own_layers_and_builders_are_right_on_our_kernel(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.support.xpu_latent_layers", tmp_path]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["v32"].pop("gap") < 0.05
    assert found == {
        "v32": {"kernels": ["triton"], "probed": ["passed"]},
        "v4": {"kernels": ["triton"] * 3, "probed": ["passed"] * 3},
    }
