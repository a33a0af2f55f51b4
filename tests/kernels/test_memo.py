import gc
import weakref

import numpy as np
import pytest
import torch

from vllm_attn_plugin.kernels import memo


class Reader:
    def __init__(self):
        self.reads = 0

    def __call__(self, tensor, question="sum"):
        return memo.remembered(tensor, question, self._read)

    def _read(self, tensor):
        self.reads += 1
        return int(tensor.sum())


@pytest.fixture(params=["watched", "as on an NPU"])
def read(request, monkeypatch):
    if request.param != "watched":
        monkeypatch.setattr(memo, "_can_watch", lambda device: False)
    return Reader()


@pytest.fixture(params=[torch.no_grad, torch.inference_mode], autouse=True)
def mode(request):
    with request.param():
        yield


WRITES = {
    "item": lambda tensor: tensor.__setitem__((1, 2), False),
    "view": lambda tensor: tensor.view(-1)[5:].zero_(),
    "copy": lambda tensor: tensor.copy_(torch.eye(4)),
    "out": lambda tensor: torch.logical_not(tensor, out=tensor),
    "index": lambda tensor: tensor.index_put_((torch.tensor([0]),), torch.tensor(False)),
    "triangle": lambda tensor: tensor.tril_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_reads_once_until_a_write(read, write, device):
    tensor = torch.ones(4, 4, dtype=torch.bool, device=device)
    assert [read(tensor[None]) for _ in range(3)] == [16] * 3  # each time through a new view
    assert read.reads == 1
    WRITES[write](tensor)
    assert read(tensor[None]) == read(tensor[None]) == int(tensor.sum()) != 16
    assert read.reads == 2


def test_an_unchanged_tensor_is_neither_compared_nor_moved(monkeypatch, device):
    monkeypatch.delattr(torch, "equal")
    read, tensor = Reader(), torch.ones(64, device=device)
    address = tensor.data_ptr()
    assert read(tensor) == read(tensor) == 64
    assert tensor.zero_().data_ptr() == address


def test_a_new_answer_does_not_revive_a_stale_one(read):
    tensor = torch.ones(4)
    read(tensor, "first")
    tensor.zero_()
    read(tensor, "second")
    assert read(tensor, "first") == 0


def test_views_of_one_storage_have_their_own_answers(read):
    tensor = torch.arange(40)
    assert [read(tensor[start:][:2]) for start in range(20)] == [2 * start + 1 for start in range(20)]
    assert read(tensor[::2][:2]) == 2
    assert len(memo._answers[tensor.untyped_storage()]) == memo.ANSWERS_PER_STORAGE


@pytest.mark.parametrize("owner", ["numpy", "torch"])
def test_sees_writes_through_numpy(read, owner):
    tensor = torch.from_numpy(np.ones(4)) if owner == "numpy" else torch.ones(4)
    array = tensor.numpy()
    assert read(tensor) == 4
    array[0] = 0
    assert read(tensor) == 3


def test_a_new_tensor_at_a_freed_address_is_read(read):
    addresses = []
    for count in range(20):
        # So large that the system maps it anew, at the address that it has just taken back.
        tensor = torch.empty(2**24, dtype=torch.int64)[:64].fill_(count)
        addresses.append(tensor.data_ptr())
        assert read(tensor) == 64 * count
        del tensor
    assert len(set(addresses)) < len(addresses)


def test_answers_die_with_their_tensor(read):
    tensor = torch.ones(4)
    answer = weakref.ref(memo.remembered(tensor, "copy", torch.clone))
    assert answer() is not None
    del tensor
    gc.collect(0)
    assert answer() is None
