"""The stand-in's graphs freeze what real ones freeze. Otherwise a replay on them would prove nothing."""

import pytest
import torch

from tests.kernels.ascend.test_standin import PAGED, QUERY, seen, train

pytestmark = pytest.mark.only_on("ascend")

CACHE = torch.eye(128, 16).half().repeat(2, 1, 1)
ROW, OTHER_ROW, UNUSED = QUERY[:1], QUERY[1:], torch.empty(1)


def decode(npu, out, key_len, query=ROW):
    arguments = {"value": CACHE, "num_query_heads": 2, "num_key_value_heads": 1, "input_layout": "TND"}
    npu.npu_fused_infer_attention_score_v2.out(
        query, **PAGED | arguments, actual_seq_qlen=[1], actual_seq_kvlen=[key_len], out=[out, UNUSED]
    )


@pytest.fixture
def captured(npu):
    """A graph that waits for an event, decodes over two keys in a task group, and doubles the result."""
    graph, event, out = npu.npu.NPUGraph(), npu.npu.ExternalEvent(), torch.empty(1, 2, 16).half()
    with npu.npu.graph(graph):
        event.wait(None)
        event.reset(None)
        npu.npu.graph_task_group_begin(None)
        decode(npu, out, 2)
        group = npu.npu.graph_task_group_end(None)
        doubled = out * 2
    return graph, event, group, out, doubled.zero_()


def test_a_replay_reads_new_data_but_runs_no_python(npu):
    graph, data, factor = npu.npu.NPUGraph(), torch.ones(2, 2), [2]
    with npu.npu.graph(graph):
        result = data.T.reshape(4) * factor[0]
    data.fill_(5)
    factor[0] = 3
    graph.replay()
    assert result.tolist() == [10] * 4


def test_a_replay_waits_for_its_event_and_keeps_its_lengths_until_an_update(npu, captured):
    graph, event, group, out, doubled = captured
    graph.replay()
    assert not doubled.any()
    event.record(None)
    assert seen([doubled]) == [[0, 1]]
    graph.replay()
    npu.npu.graph_task_update_begin(None, group)
    decode(npu, out, 4)
    npu.npu.graph_task_update_end(None)
    assert seen([doubled]) == [[0, 1]]
    event.record(None)
    assert seen([doubled]) == [[0, 1, 2, 3]]


def test_a_forgotten_event_is_an_error(captured):
    graph = captured[0]
    graph.replay()
    with pytest.raises(RuntimeError, match="still waits"):
        graph.replay()


def test_an_update_cannot_move_the_query(npu, captured):
    _, _, group, out, _ = captured
    npu.npu.graph_task_update_begin(None, group)
    decode(npu, out, 2, OTHER_ROW)
    with pytest.raises(RuntimeError, match="same query"):
        npu.npu.graph_task_update_end(None)


@pytest.mark.parametrize("work", [lambda npu: QUERY.sum().item(), lambda npu: QUERY.nonzero(), train])
def test_what_cannot_be_captured_raises(npu, work):
    with pytest.raises(RuntimeError, match="cannot be captured"), npu.npu.graph(npu.npu.NPUGraph()):
        work(npu)
