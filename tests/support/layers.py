"""The real vLLM without a model runner, on any supported version: its configuration and its layers."""

import fnmatch
import json
import sys
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.engines import engine_config
from tests.support.vendors import fused
from vllm_attn_plugin import settings

HEADS, HEAD_SIZE, BLOCK = 2, 64, 128


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    """Loads the plugin as vLLM does."""
    pytest.importorskip("vllm")
    from vllm.model_executor.models import registry

    from vllm_attn_plugin.entry_points import register

    register()
    # vLLM would start a process, and import itself again, to inspect each architecture.
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Builds the engine's configuration from a `config.json`, whether or not the CPU could run the model."""
    from vllm.config import VllmConfig

    monkeypatch.setattr("vllm_attn_plugin.platforms.cpu.policy.runner_problems", lambda config: ())
    allow_float16(monkeypatch)
    for check in fnmatch.filter(vars(VllmConfig), "_validate*_model_runner"):
        monkeypatch.setattr(VllmConfig, check, lambda config: None)

    def build(checkpoint, kernel=None, **options):
        if kernel:
            monkeypatch.setenv(settings.BACKEND_VARIABLE, kernel)
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(checkpoint))
        return engine_config(folder, **({"skip_tokenizer_init": True, "dtype": "float16"} | options))

    return build


def allow_float16(monkeypatch):
    """Real Gemma weights overflow it. Ours don't, and bfloat16 is too coarse to compare."""
    monkeypatch.setattr("vllm.config.model._FLOAT16_NOT_SUPPORTED_MODELS", {})


def unpatch(monkeypatch, owner, name):
    """Put the engine's own function back for this test."""
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, getattr(function, "__wrapped__", function))


def pristine(name):
    """A second copy of a module of the engine, which no patch has touched."""
    spec = spec_from_file_location(f"{name}_pristine", find_spec(name).origin)
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def building(config):
    """The context in which vLLM constructs a model."""
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        yield


@contextmanager
def as_given():
    """Layers that are built meanwhile belong to no model, so nothing is mended."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm_attn_plugin.engine.audit.layer_audit._counterpart", lambda *args: None)
        yield


def common_metadata(query_lens, key_lens, block=BLOCK, **fields):
    """What a runner hands a builder. Every sequence gets its own run of blocks, after the null block."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    width = -(-max(key_lens) // block)
    table = 1 + torch.arange(len(key_lens) * width, dtype=torch.int32).view(-1, width)
    starts = torch.tensor([0, *query_lens]).cumsum(0).int()
    slots = [
        row[0] * block + torch.arange(keys - queries, keys)
        for row, queries, keys in zip(table, query_lens, key_lens, strict=True)
    ]
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor(key_lens, dtype=torch.int32),
        seq_lens_cpu_upper_bound=torch.tensor(key_lens, dtype=torch.int32),
        num_reqs=len(key_lens),
        num_actual_tokens=sum(query_lens),
        max_query_len=max(query_lens),
        max_seq_len=max(key_lens),
        block_table_tensor=table,
        slot_mapping=torch.cat(slots),
        **fields,
    )


class RealLayer:
    """One of vLLM's attention layers, with a cache and a metadata builder.

    It is built as given, unless `index` says which of the model's layers it is to be compared with.
    """

    def __init__(self, config, layer_class=None, index=None, scale=0.125, **options):
        from vllm.model_executor.layers.attention import Attention
        from vllm.v1.kv_cache_interface import AttentionSpec
        from vllm.v1.worker.utils import AttentionGroup

        self.config, dtype = config, config.model_config.dtype
        number = len(config.compilation_config.static_forward_context) if index is None else index
        self.name = f"layers.{number}.attn"
        with building(config), as_given() if index is None else nullcontext():
            self.layer = (layer_class or Attention)(HEADS, HEAD_SIZE, scale, prefix=self.name, **options)
            spec = AttentionSpec(block_size=BLOCK, num_kv_heads=HEADS, head_size=HEAD_SIZE, dtype=dtype)
            self.group = AttentionGroup(self.layer.attn_backend, [self.name], spec, 0)
            self.group.create_metadata_builders(config, torch.device("cpu"))
        self.layer.kv_cache = torch.zeros(8, BLOCK, HEADS, 2 * HEAD_SIZE, dtype=dtype).transpose(1, 2)

    def seen(self, common, step=None):
        """For each query row, the positions of the keys that it sees. Positions must stay below 64."""
        from vllm.forward_context import set_forward_context

        step = step or self.group.get_metadata_builder().build(0, common)
        values = torch.eye(HEAD_SIZE, dtype=self.layer.dtype)[common.slot_mapping % BLOCK].repeat(1, HEADS)
        zeros = torch.zeros_like(values)
        slots = {self.name: common.slot_mapping}
        with set_forward_context({self.name: step}, self.config, slot_mapping=slots), self.on_its_kernel():
            out = self.layer(zeros, zeros, values)
        return [row.nonzero().flatten().tolist() for row in out[:, :HEAD_SIZE]]

    def on_its_kernel(self):
        return fused(self.layer.impl.kernel.name) if settings.strict() else nullcontext()

    def step_from(self, model_state, common):
        """The metadata that one of the V2 runner's model states builds for this batch."""
        from vllm.config import CUDAGraphMode

        rows = torch.arange(common.num_reqs)
        batch = SimpleNamespace(
            req_ids=[str(row) for row in rows.tolist()],
            num_reqs=common.num_reqs,
            num_tokens=common.num_actual_tokens,
            query_start_loc=common.query_start_loc,
            query_start_loc_np=common.query_start_loc.numpy(),
            num_scheduled_tokens=common.query_start_loc.diff().numpy(),
            seq_lens=common.seq_lens,
            seq_lens_cpu_upper_bound=common.seq_lens,
            idx_mapping=rows,
            idx_mapping_np=rows.numpy(),
            is_prefilling_np=(rows >= 0).numpy(),
            **dict.fromkeys(["max_query_len", "positions", "prompt_lens", "fast_prefill", "pcp"]),
            **dict.fromkeys(["dcp_local_seq_lens", "dcp_local_seq_lens_cpu_upper_bound"]),
        )
        tables, slots = (common.block_table_tensor,), common.slot_mapping[None]
        cache = SimpleNamespace(kv_cache_groups=[None])
        return model_state.prepare_attn(batch, CUDAGraphMode.NONE, tables, slots, [[self.group]], cache)[
            self.name
        ]


def keys(first, last):
    return list(range(first, last + 1))


def kinds(config):
    """The kinds of layer that start-up foretold."""
    from vllm_attn_plugin.engine.state import forecast_of

    return forecast_of(config).kinds


def selections(config):
    """What start-up selected for each of them."""
    from vllm_attn_plugin.engine.state import forecast_of

    return list(forecast_of(config).selections.values())


def selected_again(config, drafter=False):
    """What layers of those kinds would get if they were built now."""
    from vllm_attn_plugin.engine.selection.selector import select

    return [select(config, kind.spec, drafter) for kind in kinds(config)]


def on_another_platform(monkeypatch):
    """`auto` leaves the layers of later configurations to the engine, as it does on CUDA."""
    from vllm_attn_plugin.engine import policy

    monkeypatch.setattr(policy, "_host", policy.Policy())


def on_real_triton(name):
    """A copy of one of vLLM's modules. Without a GPU, the original has its kernels on a placeholder."""
    import triton

    import_module(name)
    with mock.patch.multiple("vllm.triton_utils", triton=triton, tl=triton.language):
        return pristine(name)
