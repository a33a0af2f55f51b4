"""Several guided denoising steps of vllm-omni's own transformers, against the same on dense attention."""

from types import SimpleNamespace

import pytest
import torch

from tests.diffusion.omni.waits import Waits
from tests.support.capabilities import prove

TOLERANCE = 0.03
WITH_SPANS = ("HiDream", "MaskedHiDream")


@pytest.fixture
def pipelines(omni, monkeypatch):
    # Loaded here, so that each forked worker need not load them again.
    import vllm_omni.diffusion.models.flux.flux_transformer
    import vllm_omni.diffusion.models.hidream_o1_image.pipeline_hidream_o1_image
    import vllm_omni.diffusion.models.qwen_image.qwen_image_transformer
    import vllm_omni.diffusion.models.wan2_2.wan2_2_transformer  # noqa: F401
    from vllm_omni.diffusion.layers.custom_op import CustomOp

    from tests.diffusion.omni import pipelines

    monkeypatch.setattr(CustomOp, "dispatch_forward", lambda operator: operator.forward_native)  # norms, RoPE
    return pipelines


@pytest.fixture
def in_worker(omni, tmp_path_factory):
    from tests.diffusion.omni.harness import on_ranks

    return lambda work, *ranks, **degrees: on_ranks(work, tmp_path_factory.mktemp("ranks"), *ranks, **degrees)


def references(pipeline):
    """The right result, and that of a wrong mask."""
    results = []
    for wrong in (False, True):
        with pipeline.on_reference(wrong):
            results.append(pipeline.denoise().double())
    return results


@pytest.mark.parametrize("auto", [False, True], ids=["named", "auto"])
@pytest.mark.parametrize("name", ["Wan", "Flux", "QwenImage", *WITH_SPANS])
def test_denoises_as_on_the_reference(omni, engine_kernel, pipelines, in_worker, name, auto):
    omni.start(engine_kernel, strict=True, auto=auto, platform=omni.vendor_of(engine_kernel), mindie=True)
    is_ours = not auto or name in WITH_SPANS

    def work(rank):
        with omni.configured() as config:
            pipeline = getattr(pipelines, name)(config)
            with omni.running(fused=is_ours or engine_kernel == "xpu"):  # Intel's stock operator is ours too
                result = pipeline.denoise()
            prove(result, *references(pipeline), TOLERANCE)
        assert all(
            omni.kernels_of(layer) == ({engine_kernel} if is_ours else set()) for layer in pipeline.layers
        )
        if engine_kernel != "xpu":
            assert len(omni.mindie.calls) == (0 if is_ours else 2 * pipelines.STEPS * len(pipeline.layers))

    in_worker(work)


def test_a_compiled_transformer_denoises_as_on_the_reference(served, engine_kernel, pipelines, in_worker):
    from vllm_omni.diffusion.compile import regionally_compile

    def work(rank):
        graphs = []
        with served.configured() as config:
            pipeline = pipelines.QwenImage(config)
            wanted = references(pipeline)
            options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
            regionally_compile(pipeline.transformer, **options)
            with served.running():
                prove(pipeline.denoise(), *wanted, TOLERANCE)
        assert 0 < len(graphs) < len(pipeline.layers)
        assert all("vllm_attn_plugin.diffusion_attention" in graph.code for graph in graphs)
        assert all(served.kernels_of(layer) == {engine_kernel} for layer in pipeline.layers)

    in_worker(work)


@pytest.mark.parametrize(("name", "auto"), [("Wan", False), ("QwenImage", False), ("QwenImage", True)])
def test_two_ulysses_ranks_denoise_as_one_on_the_reference(
    omni, engine_kernel, pipelines, in_worker, name, auto
):
    from vllm_omni.diffusion.registry import _apply_sequence_parallel_if_enabled

    omni.start(engine_kernel, strict=True, auto=auto, platform=omni.vendor_of(engine_kernel), mindie=True)

    def work(rank):
        with omni.configured() as config:
            wanted = references(getattr(pipelines, name)(config))
        with omni.configured(parallel={"ulysses_degree": 2}) as config:
            pipeline = getattr(pipelines, name)(config)
            _apply_sequence_parallel_if_enabled(SimpleNamespace(transformer=pipeline.transformer), config)
            with omni.running(fused=not auto or engine_kernel == "xpu"):
                prove(pipeline.denoise(), *wanted, TOLERANCE)
        kernels = set() if auto else {engine_kernel}
        assert all(omni.kernels_of(layer) == kernels for layer in pipeline.layers)
        if not auto:  # each rank had half of the heads
            assert any("1/1 heads" in route.kind for route in pipeline.layers[0].attention.layer.shared.rows)

    in_worker(work, 2, ulysses_degree=2)


@pytest.mark.parametrize("name", ["Wan", "QwenImage"])
def test_a_step_waits_for_the_device_no_more_often_than_on_stock(
    omni, engine_kernel, pipelines, in_worker, name
):
    platform = omni.vendor_of(engine_kernel)

    def waits_of_a_step(*setting, **options):
        omni.start(*setting, platform=platform, **options)
        omni.restart()
        with omni.configured() as config:
            pipeline = getattr(pipelines, name)(config)
            pipeline.denoise(1)  # the warm-up
            with Waits() as waits:
                pipeline.denoise(1)
        return waits.count

    def work(rank):
        for mindie in (False, True) if platform == "npu" else (False,):
            stock = waits_of_a_step("off", mindie=mindie)
            assert waits_of_a_step(engine_kernel, auto=True, mindie=mindie) <= stock
        masked_calls = 2 * 3 if name == "QwenImage" else 0
        named = waits_of_a_step(engine_kernel)
        if platform == "npu":  # a named kernel needs the lengths on the host, which a stock NPU never does
            assert named == stock + masked_calls
        else:
            assert named <= stock - masked_calls

    in_worker(work)


def test_waits_are_counted():
    mask = torch.arange(4) > 1
    with Waits() as waits:
        assert mask.any() and mask.sum().item() and len(mask[mask]) and mask.cpu().sum().item() and len(~mask)
    assert waits.count == 4
