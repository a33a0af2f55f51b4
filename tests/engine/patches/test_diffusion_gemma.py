"""The engine's real sampler functions."""

import inspect
import sys
from importlib import import_module

import pytest
import torch

from tests.support.layers import pristine

MODULE = "vllm.model_executor.models.diffusion_gemma"
CANVAS, VOCABULARY, HIDDEN = 4, 8, 6


@pytest.fixture
def no_compiler():
    with torch.compiler.set_stance("fail_on_recompile"):
        yield


@pytest.fixture(scope="module")
def stock():
    return pristine(MODULE)


def rejected(module):
    return module._compute_num_rejected(torch.tensor([4, 4]), torch.tensor([0, 3]), torch.tensor([0, 2, 6]))


def test_the_sampler_needs_no_compiler(no_compiler):
    module = import_module(MODULE)
    assert rejected(module).tolist() == [2, 1]
    if softcap := getattr(module, "_softcap_logits", None):
        assert softcap(torch.tensor([1e4]), 30.0) == 30


def test_without_the_patch_it_does(stock, no_compiler):
    from vllm_attn_plugin.engine.patches.fixes.diffusion_gemma_eager import PATCH

    if not PATCH.is_active():
        assert rejected(stock).tolist() == [2, 1]
        return
    with pytest.raises(RuntimeError, match="fail_on_recompile"):
        rejected(stock)


def denoise(module, step):
    """One step of a bfloat16 model that is sure of token 3. Returns its self-conditioning state."""
    states = module.DiffusionGemmaRequestStates(1, CANVAS, VOCABULARY, 8, torch.device("cpu"), HIDDEN, 2)
    slot, embeddings = torch.tensor([0]), torch.arange(VOCABULARY).bfloat16()[:, None].repeat(1, HIDDEN)
    logits = 100 * torch.eye(VOCABULARY)[[3] * CANVAS]
    conditioning = (states.self_conditioning_embeds, embeddings, torch.tensor(2.0).bfloat16())
    step(
        *(logits, slot, slot, slot, torch.tensor([CANVAS])),
        *(states.canvas, states.argmax_canvas, states.step, states.is_encoder_phase, states.confident),
        *(*conditioning, states.accepted_canvas_history, states.accepted_canvas_history_len),
        *(torch.zeros_like(states.canvas), torch.zeros_like(slot), torch.zeros_like(states.canvas)),
        *(8.0, 0.5, 1.0, 0.1, VOCABULARY, CANVAS, 2, 0.1, 0, VOCABULARY, 1, ""),
    )
    return states.self_conditioning_embeds


def test_self_conditioning_is_written_in_the_dtype_of_its_state(stock, no_compiler):
    from vllm_attn_plugin.engine.patches.fixes.diffusion_gemma_dtype import PATCH

    module, expected = import_module(MODULE), torch.full((1, CANVAS, HIDDEN), 6.0)
    if PATCH.is_active():
        torch.testing.assert_close(denoise(module, module._compiled_sample_step), expected)
        with pytest.raises(RuntimeError, match="dtypes match"):
            denoise(stock, inspect.unwrap(stock._compiled_sample_step))
        return
    if not hasattr(module, "_store_self_conditioning"):
        pytest.skip("this engine converts the state inside its sampling step")
    state, slot, unpinned = torch.zeros_like(expected), torch.tensor([0]), torch.zeros(1, CANVAS, dtype=bool)
    model = (torch.full((1, HIDDEN), 3.0).bfloat16(), torch.tensor(2.0).bfloat16())
    module._store_self_conditioning(
        state, slot, slot == 0, torch.ones(1, CANVAS, 1), unpinned, *model, 0, 1, 1, ""
    )
    torch.testing.assert_close(state, expected)


def test_cuda_keeps_its_compiled_sampler(stock, monkeypatch):
    from vllm.platforms import current_platform

    from vllm_attn_plugin.engine.patches.fixes import diffusion_gemma_dtype, diffusion_gemma_eager

    monkeypatch.setattr(type(current_platform), "is_cuda_alike", lambda platform: True)
    assert not diffusion_gemma_eager.PATCH.needed(stock)
    assert not diffusion_gemma_dtype.PATCH.needed(stock)


def test_no_other_patch_installs_a_skipped_one(monkeypatch):
    from vllm_attn_plugin.engine.patches.fixes import diffusion_gemma_dtype, diffusion_gemma_eager

    if not diffusion_gemma_dtype.PATCH.is_active():
        pytest.skip("this engine needs neither patch")
    monkeypatch.setenv("VLLM_ATTN_PLUGIN_SKIP", "diffusion_gemma_eager")
    monkeypatch.setitem(sys.modules, MODULE, module := pristine(MODULE))
    module.__name__ = MODULE
    monkeypatch.setitem(diffusion_gemma_eager.PATCH.edits, MODULE, lambda module: pytest.fail("installed"))
    diffusion_gemma_dtype.PATCH.install()
    assert module._compiled_sample_step.__wrapped__._torchdynamo_orig_callable
