"""Layers share what they have read from a mask within one step, and never serve a stale one."""

import weakref

import pytest
import torch

from tests.diffusion.oracle import SCALE, additive, assert_matches, expected, random_inputs, span_mask
from vllm_attn_plugin.diffusion import attention
from vllm_attn_plugin.diffusion.shared import SharedState
from vllm_attn_plugin.diffusion.step import Comparison
from vllm_attn_plugin.kernels.route import get_kernel

INPUTS = random_inputs(1, 8, 8)


class Request:
    pass


class Transformer:
    """Four layers, with counts of their inspections and of their launches."""

    def __init__(self, monkeypatch):
        self.request, self.inspections, self.launches = None, [], []
        self.shared = SharedState(get_kernel("torch"), False, lambda: self.request)
        self.layers = [self.shared.new_layer(SCALE) for _ in range(4)]
        for name, log in (("inspect_mask", self.inspections), ("_attend", self.launches)):
            real = getattr(attention, name)
            monkeypatch.setattr(attention, name, lambda *args, f=real, log=log: log.append(1) or f(*args))

    def run(self, index, wanted, **options):
        result = attention.diffusion_attention(self.layers[index], *INPUTS, **options)
        assert_matches(result, expected(*INPUTS, wanted))

    def step(self, mask):
        for index in range(4):
            self.run(index, mask, mask=mask)


@pytest.fixture(params=["idle", "busy"])
def device_state(request, monkeypatch):
    """An accelerator has not yet done a comparison when the host first asks."""
    if request.param == "busy":
        monkeypatch.setattr(Comparison, "is_done", lambda comparison: False)
    return request.param


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def transformer(request, monkeypatch, device_state):
    with request.param():
        yield Transformer(monkeypatch)


def all_true(*shape):
    return torch.ones(shape or (1, 1, 8, 8), dtype=torch.bool)


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.long, additive])
@pytest.mark.parametrize("shape", [(1, 8), (1, 1, 8, 8)])
def test_each_step_inspects_a_mask_once_even_if_each_layer_rebuilds_it(transformer, shape, form):
    keep = (torch.arange(8) != 2).expand(shape)
    for step in (1, 2):
        for index in range(4):
            transformer.run(index, keep, mask=form(keep))
        assert len(transformer.inspections) == step
    assert len(transformer.launches) == 8
    assert transformer.shared.lower.cache_info().misses == 1


ALIASES = {
    "itself": lambda mask: mask,
    "data": lambda mask: mask.data,
    "dlpack": torch.from_dlpack,
    "numpy": torch.Tensor.numpy,
}


@pytest.mark.parametrize("next_layer", [0, 1], ids=["between steps", "within a step"])
@pytest.mark.parametrize("shape", [(1, 8), (1, 1, 8, 8)])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_write_is_seen_whatever_it_goes_through(transformer, alias, shared, shape, next_layer):
    mask = all_true(*shape).share_memory_() if shared else all_true(*shape)
    other_name = ALIASES[alias](mask)
    transformer.run(0, mask, mask=mask)
    other_name[..., 3:] = False
    transformer.run(next_layer, torch.arange(8) < 3, mask=mask)


@pytest.mark.parametrize("shape", [(1, 8), (1, 1, 8, 8)])
def test_the_callers_mask_is_left_as_it_was_and_is_not_kept(transformer, shape):
    mask = all_true(*shape)
    transformer.step(mask)
    assert not torch._C._is_cow_tensor(mask) and not vars(mask)
    mask.resize_(64, 64).fill_(True)
    storage = weakref.ref(mask.untyped_storage())
    del mask
    assert storage() is None


def test_masks_that_are_strided_offset_or_expanded_are_compared_too(transformer):
    whole = all_true(1, 1, 9, 17)
    flat = whole.view(-1)
    for mask in (whole[..., 1:, 1::2], flat[3:67].view(1, 8, 8), flat[:8].expand(1, 1, 8, 8)):
        whole.fill_(True)
        transformer.run(0, mask, mask=mask)
        mask[..., 0, 5] = False
        transformer.run(1, mask, mask=mask)


def test_spans_and_lengths_changed_in_place_are_seen(transformer):
    spans, lengths = [[(1, 3)]], torch.tensor([0, 4, 8])
    transformer.run(0, span_mask(spans, 8, 8), spans=spans)
    spans[0].append((4, 8))
    transformer.run(1, span_mask(spans, 8, 8), spans=spans)
    transformer.run(2, torch.block_diag(all_true(4, 4), all_true(4, 4)), cu_seqlens=[lengths, lengths])
    lengths[1] = 8
    transformer.run(3, None, cu_seqlens=[lengths, lengths])


def test_layers_with_masks_of_their_own_waste_at_most_one_launch(transformer, device_state):
    for index in range(4):
        mask = torch.arange(8)[None] != index
        transformer.run(index, mask, mask=mask)
    assert len(transformer.launches) == {"idle": 4, "busy": 5}[device_state]


def test_a_step_ends_with_its_request(transformer):
    mask, first = all_true(), Request()
    for index, transformer.request in enumerate([first, first, Request()]):
        transformer.run(index, mask, mask=mask)
    assert len(transformer.inspections) == 2
    assert transformer.shared.step.readings
    transformer.request = None
    assert not transformer.shared.step.readings
