"""The public `Plan`, and both public forms under `torch.compile`."""

import copy
import gc
import pickle
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import vllm_attn_plugin
from vllm_attn_plugin import Plan, Visibility, attention
from vllm_attn_plugin.checks.case import FINITE_POISON, Case, Inputs, mismatch
from vllm_attn_plugin.kernels.route import get_kernel

STEP = Case("", (Visibility(20, 40, window=16, spans=[(24, 32)], clamp_spans=True), Visibility(1, 9)))


def inputs_of(case, device):
    return Inputs.of(case, torch.float16, device, FINITE_POISON)


def run(plan, inputs, **options):
    return plan.run(inputs.query, inputs.key, inputs.value, sinks=inputs.scoring.sinks, **options)


@pytest.fixture
def step(device):
    return inputs_of(STEP, device)


def test_one_plan_serves_layers_of_several_shapes_and_lowers_each_once(kernel, device, step, monkeypatch):
    kernel_class, shapes = type(get_kernel(kernel)), []
    lower = kernel_class.lower
    monkeypatch.setattr(kernel_class, "lower", lambda *given: shapes.append(given[2]) or lower(*given))
    layers = [step, inputs_of(replace(STEP, heads=3, kv_heads=1, head_size=128), device)]
    plan = Plan(STEP.batch, block_table=step.block_table, kernel=kernel, strict=True)
    for layer in layers * 2:
        assert mismatch(run(plan, layer), layer.reference()) is None
    assert [shape.head_size for shape in shapes] == [64, 128]


def test_options_may_differ_from_layer_to_layer(kernel, device, step):
    plan = Plan(STEP.batch, block_table=step.block_table, kernel=kernel)
    for changes in (
        {},
        {"sinks": True},
        {"scale": 0.3},
        {"softcap": 2.0},
        {"softcap": 5.0},
        {"value_size": 32},
    ):
        layer = inputs_of(replace(STEP, **changes), device)
        out = run(plan, layer, scale=layer.scoring.scale, softcap=layer.scoring.softcap)
        assert mismatch(out, layer.reference()) is None


@pytest.mark.parametrize("form", ["contiguous", "strided", "the query"])
def test_out_receives_the_result(kernel, step, form):
    expected, wide = step.reference(), step.query.new_full((21, 4, 128), torch.nan)
    out = {"contiguous": wide[..., :64].clone(), "strided": wide[..., ::2], "the query": step.query}[form]
    assert run(Plan(STEP.batch, block_table=step.block_table, kernel=kernel), step, out=out) is out
    assert mismatch(out, expected) is None


def test_out_may_be_a_key_that_later_rows_still_need(kernel, device):
    inputs = inputs_of(Case("", (Visibility(4, 2), Visibility(2, 4)), layout="packed", heads=2), device)
    expected = inputs.reference()
    assert mismatch(run(Plan(inputs.case.batch, kernel=kernel), inputs, out=inputs.key), expected) is None


def test_out_may_overlap_an_input_through_another_storage(kernel):
    rows = 300
    memory = torch.randn(rows + 100, 2, 64, generator=torch.Generator().manual_seed(0)).half().numpy()
    value, out = torch.from_numpy(memory[:rows]), torch.from_numpy(memory[100:])
    query, batch = value.clone(), [Visibility(rows, rows, spans=[(120, 140)])]
    expected = attention(query, query, value, batch, kernel=kernel)
    assert torch.equal(Plan(batch, kernel=kernel).run(query, query, value, out=out), expected)


def test_out_may_hold_the_sinks(kernel, step):
    plan, out = Plan(STEP.batch, block_table=step.block_table, kernel=kernel), step.query.clone()
    tensors, sinks = (step.query, step.key, step.value), out[0, 0, :4]
    expected = plan.run(*tensors, sinks=sinks.clone())
    assert torch.equal(plan.run(*tensors, sinks=sinks, out=out), expected)


def test_a_second_call_sees_what_was_written_to_the_block_table(kernel, step):
    step.attention(kernel)
    step.block_table.copy_(3 - step.block_table)
    for cache in (step.key, step.value):
        cache[[1, 2]] = cache[[2, 1]]
    assert mismatch(step.attention(kernel), step.reference()) is None


def test_a_plan_keeps_its_own_block_table(kernel, step):
    plan = Plan(STEP.batch, block_table=step.block_table, kernel=kernel)
    step.block_table.zero_()
    assert mismatch(run(plan, step), step.reference()) is None


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("query", lambda query: query[1:], "add up to 21, but query has 20 rows"),
        ("query", lambda query: query.tolist(), "query must be a torch.Tensor"),
        ("key", lambda key: key.flatten(0, 1), "key must be"),
        ("key", lambda key: key.float(), "key must have query's dtype"),
        ("value", lambda value: value[:, :, :1], "value must have key's shape"),
        ("value", lambda value: value.to("meta"), "value must be on query's device"),
        ("out", lambda out: out[1:], r"out must be torch.float16 \[21, 4, 64\]"),
        ("out", lambda out: out.float(), "out must be torch.float16"),
        ("out", lambda out: out.to("meta"), "out must be on query's device"),
        ("out", lambda out: out[:1].expand_as(out), "out must not be an expanded view"),
        ("scale", lambda scale: torch.nan, "scale must be"),
    ],
)
def test_what_does_not_fit_is_refused_even_after_a_good_run(step, name, change, message):
    plan = Plan(STEP.batch, block_table=step.block_table)
    good = {"query": step.query, "key": step.key, "value": step.value, "out": step.query.clone(), "scale": 1}
    plan.run(**good)
    with pytest.raises(ValueError, match=message):
        plan.run(**good | {name: change(good[name])})


def test_a_smaller_cache_than_the_table_names_is_refused_after_a_good_run():
    step = inputs_of(STEP, torch.device("cpu"))
    run(plan := Plan(STEP.batch, block_table=step.block_table), step)
    with pytest.raises(ValueError, match="names block 2, but key has 2 blocks"):
        plan.run(step.query, step.key[:2], step.value[:2])


@pytest.mark.parametrize(
    "arguments", [{"batch": Visibility(1, 1)}, {"block_table": [[0]]}, {"kernel": "cuda"}, {"strict": "no"}]
)
def test_a_plan_checks_its_own_arguments_at_once(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Plan(**{"batch": STEP.batch} | arguments)


@pytest.mark.parametrize("as_given", [list, torch.tensor], ids=["list", "tensor"])
@pytest.mark.parametrize(
    ("name", "number"),
    [("sinks", torch.nan), ("sinks", torch.inf), ("sinks", 1e39)]
    + [("alibi_slopes", number) for number in (torch.nan, torch.inf, -torch.inf)],
)
def test_sinks_and_slopes_that_no_softmax_survives_are_refused(step, device, as_given, name, number):
    values = as_given([0.0, 1.0, number, 0.0])
    options = {"block_table": step.block_table, name: values if as_given is list else values.to(device)}
    with pytest.raises(ValueError, match=f"{name} must be finite"):
        attention(step.query, step.key, step.value, STEP.batch, **options)


def test_sinks_are_checked_again_once_written_to(step, device):
    plan, sinks = Plan(STEP.batch, block_table=step.block_table), torch.full((4,), -torch.inf, device=device)
    assert mismatch(plan.run(step.query, step.key, step.value, sinks=sinks), step.reference()) is None
    with pytest.raises(ValueError, match="sinks must be finite or -inf, got nan"):
        plan.run(step.query, step.key, step.value, sinks=sinks.fill_(torch.nan))


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def operators_in(graph):
    return [str(node.target) for node in graph.graph.nodes if "vllm_attn_plugin" in str(node.target)]


def test_attention_is_one_operator_of_one_graph(kernel, device, compiler):
    inputs = inputs_of(replace(STEP, sinks=True, scale=0.2, value_size=32), device)

    @torch.compile(fullgraph=True, backend=compiler)
    def layer(query, key, value, table, sinks):
        batch = [Visibility(20, 40, window=16, spans=[(24, 32)], clamp_spans=True), Visibility(1, 9)]
        options = {"block_table": table, "sinks": sinks, "scale": 0.2, "kernel": kernel}
        return -vllm_attn_plugin.attention(-query, -key, value, batch, **options)

    query = inputs.query.clone().requires_grad_()
    out = layer(query, inputs.key, inputs.value, inputs.block_table, inputs.scoring.sinks)
    assert mismatch(-out, inputs.reference()) is None
    assert len(operators_in(*compiler.graphs)) == 1


def test_a_new_plan_needs_no_new_graph(kernel, device, compiler):
    layer = torch.compile(
        lambda plan, *tensors, out: plan.run(*tensors, out=out), fullgraph=True, backend=compiler
    )
    for keys in (9, 50, 100):
        inputs = inputs_of(Case("", (Visibility(5, keys),)), device)
        plan, out = Plan(inputs.case.batch, block_table=inputs.block_table, kernel=kernel), inputs.query * 0
        layer(plan, inputs.query, inputs.key, inputs.value, out=out)
        assert mismatch(out, inputs.reference()) is None
    assert len(operators_in(*compiler.graphs)) == 1


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda plan: pickle.loads(pickle.dumps(plan))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_copy_of_a_plan_outlives_the_original(kernel, step, compiler, duplicate):
    run(original := Plan(STEP.batch, block_table=step.block_table, kernel=kernel), step)
    plan = duplicate(original)
    del original
    gc.collect()
    others = [Plan([Visibility(21, 21)], block_table=step.block_table[:1]) for _ in range(50)]
    layer = torch.compile(
        lambda plan: plan.run(step.query, step.key, step.value), fullgraph=True, backend=compiler
    )
    assert mismatch(layer(plan), step.reference()) is None
    assert mismatch(layer(others[0]), step.reference()) is not None


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_plan_can_be_made_inside_a_graph_of_dynamic_shapes(device, backend):
    @torch.compile(fullgraph=True, dynamic=True, backend=(compiler := CompileCounterWithBackend(backend)))
    def layer(query, key, value):
        return Plan([Visibility(len(query), len(key), window=4, prefix=2)]).run(query, key, value)

    torch.compiler.reset()
    for rows, keys in ((5, 9), (7, 30)):
        inputs = inputs_of(Case("", (Visibility(rows, keys, window=4, prefix=2),), layout="packed"), device)
        assert mismatch(layer(inputs.query, inputs.key, inputs.value), inputs.reference()) is None
    assert compiler.frame_count == 1


def test_a_compiled_call_checks_its_arguments(step, compiler):
    layer = torch.compile(attention, fullgraph=True, backend=compiler)
    with pytest.raises(ValueError, match="sinks must be finite"):
        layer(
            step.query, step.key, step.value, STEP.batch, block_table=step.block_table, sinks=[torch.inf] * 4
        )
