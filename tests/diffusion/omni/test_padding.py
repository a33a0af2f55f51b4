"""Models that drop their padding masks: a sample's result must not depend on the others in its batch."""

import inspect

import pytest
import torch

pytest.importorskip("vllm_omni")

from vllm.utils.torch_utils import set_default_torch_dtype

from tests.diffusion.omni.harness import on_ranks
from tests.diffusion.omni.pipelines import DTYPE, WIDTH, Pipeline, noise


@pytest.fixture(autouse=True)
def plain_norms(monkeypatch):
    """The Ascend stand-in has attention's operators alone."""
    from vllm_omni.diffusion.layers.norm import RMSNorm

    monkeypatch.setattr(RMSNorm, "forward_npu", RMSNorm.forward_native)


class ZImage(Pipeline):
    def build(self, config):
        from vllm_omni.diffusion.models.z_image.z_image_transformer import ZImageTransformer2DModel

        sizes = {"in_channels": 4, "dim": 128, "cap_feat_dim": WIDTH, "axes_dims": [16, 24, 24]}
        return ZImageTransformer2DModel(n_layers=2, n_refiner_layers=1, n_heads=2, n_kv_heads=2, **sizes)

    def first_of(self, lengths):
        images = [noise(4, 1, 8, 8, seed=index) for index in range(len(lengths))]
        prompts = [noise(length, WIDTH, seed=length) for length in lengths]
        return self.transformer(images, torch.full((len(lengths),), 0.5, dtype=DTYPE), prompts)[0][0]


class OmniGen2(Pipeline):
    def build(self, config):
        from vllm_omni.diffusion.models.omnigen2.omnigen2_transformer import OmniGen2Transformer2DModel

        sizes = {"in_channels": 4, "hidden_size": 128, "text_feat_dim": WIDTH, "axes_dim_rope": (16, 24, 24)}
        heads = {"num_attention_heads": 2, "num_kv_heads": 2}
        return OmniGen2Transformer2DModel(num_layers=2, num_refiner_layers=1, **heads, **sizes)

    def first_of(self, lengths):
        model, count = self.transformer, len(lengths)
        images = torch.stack([noise(4, 8, 8, seed=index) for index in range(count)])
        prompts = torch.nn.utils.rnn.pad_sequence(
            [noise(n, WIDTH, seed=n) for n in lengths], batch_first=True
        )
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        rotations = model.rope_embedder.get_freqs_cis((16, 24, 24), (1024, 1664, 1664), 10000)
        return model(images, torch.full((count,), 0.5, dtype=DTYPE), prompts, rotations, mask)[0]


def distance(first, second):
    return float((first - second).norm() / second.norm())


@pytest.mark.parametrize("pipeline", [ZImage, OmniGen2])
def test_a_sample_is_the_same_beside_a_longer_one(served, tmp_path, pipeline):
    def work(rank):
        with served.configured() as config, set_default_torch_dtype(DTYPE), served.running():
            model = pipeline(config)
            alone = model.first_of([9])
            assert distance(model.first_of([9, 100]), alone) < 0.01
            for module in model.transformer.modules():
                if type(module).__name__ == f"{pipeline.__name__}Attention":
                    module.forward = inspect.unwrap(type(module).forward).__get__(module)
            assert distance(model.first_of([9, 100]), alone) > 0.03
            assert torch.equal(model.first_of([9]), alone)

    on_ranks(work, tmp_path)


@pytest.mark.parametrize("pipeline", [ZImage, OmniGen2])
def test_and_in_two_ulysses_ranks(served, tmp_path, pipeline):
    from vllm_omni.diffusion.distributed.sp_plan import SequenceParallelConfig
    from vllm_omni.diffusion.forward_context import get_forward_context
    from vllm_omni.diffusion.hooks.sequence_parallel import apply_sequence_parallel

    def work(rank):
        with served.configured() as config, served.running():
            alone = pipeline(config).first_of([9])
        with served.configured(parallel={"ulysses_degree": 2}) as config, served.running():
            model = pipeline(config)
            apply_sequence_parallel(
                model.transformer, SequenceParallelConfig(ulysses_degree=2), model.transformer._sp_plan
            )
            get_forward_context().sp_plan_hooks_applied = True
            for lengths in ([9], [9, 101]):
                assert distance(model.first_of(lengths), alone) < 0.01

    on_ranks(work, tmp_path, 2, ulysses_degree=2)


def test_a_compiled_block_keeps_one_graph_and_its_mask(served, tmp_path):
    def work(rank):
        with served.configured() as config, served.running():
            model = ZImage(config)
            alone = model.first_of([9])
            for block in model.transformer.layers:
                block.forward = torch.compile(block.forward, backend="eager", fullgraph=True)
            assert distance(model.first_of([9, 100]), alone) < 0.01

    on_ranks(work, tmp_path)
