"""Sleep mode, a device that an operator has killed, and flash-attn-npu's habits, on the real runner."""

from pkgutil import resolve_name

import flash_attn_npu_3
import pytest
import torch
import torch_npu
from torch_npu.device import FailingQueue, Pools
from vllm.platforms import current_platform
from vllm_ascend.device_allocator.camem import CaMemAllocator

from tests.platforms.ascend.on_runner.device import HAS_V1_RUNNER, WORKER
from tests.support import checkpoints, tiny_models
from tests.support.engines import engine, generate, token_prompts
from tests.support.layers import building, configure, plugin  # noqa: F401
from tests.support.tiny_models import noise_image, text
from vllm_attn_plugin.checks import self_check
from vllm_attn_plugin.entry_points import ASCEND_PATCHES
from vllm_attn_plugin.kernels.ascend import operators
from vllm_attn_plugin.kernels.liveness import DeviceLostError

# ruff: noqa: F811

IMAGE = {"prompt": f"{text(5)} <start_of_image> {text(30)}", "multi_modal_data": {"image": noise_image(1)}}
# The model, the kernel, and a prompt that needs what the kernel keeps.
SLEEPERS = {
    "a named kernel": (tiny_models.mistral, "ascend", token_prompts(60)[0]),
    "soft cap": (tiny_models.gemma2, "auto", token_prompts(60)[0]),
    "ALiBi": (tiny_models.bloom, "auto", token_prompts(60)[0]),
    "image steps": (tiny_models.gemma3, "auto", IMAGE),
}


@pytest.fixture
def fresh_process():
    """As if no kernel had run yet."""

    def forget():
        operators._compressed_mask.cache_clear()
        flash_attn_npu_3.masks.clear()

    forget()
    yield
    forget()


@pytest.fixture
def pools(monkeypatch, fresh_process):
    made = Pools()
    monkeypatch.setattr(CaMemAllocator, "get_instance", lambda: made)
    monkeypatch.setattr(type(current_platform), "is_sleep_mode_available", lambda platform: True)
    monkeypatch.setattr(
        type(current_platform), "is_cumem_allocator_available", lambda *given: True, raising=False
    )
    monkeypatch.setattr(torch.npu, "mem_get_info", lambda *device: (2**36, 2**36), raising=False)
    # On an NPU, that is where the self-check ends.
    monkeypatch.setattr(self_check, "release_scratch", lambda device: made.empty_cache())
    return made


def answer(llm, prompt):
    (output,) = generate(llm, [prompt], max_tokens=4)
    return [{token: entry.logprob for token, entry in step.items()} for step in output.outputs[0].logprobs]


@pytest.mark.parametrize(("build", "backend", "prompt"), SLEEPERS.values(), ids=SLEEPERS)
def test_answers_are_the_same_after_a_sleep_of_either_level(
    tmp_path, monkeypatch, pools, build, backend, prompt
):
    build(tmp_path)
    worker = f"{__package__}.sleeping.Worker"
    options = {"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}, "worker_cls": worker}
    with engine(tmp_path, backend, dtype="bfloat16", enable_prefix_caching=False, **options) as llm:
        before = answer(llm, prompt)
        (model,) = llm.apply_model(lambda model: model)
        weights = {name: weight.clone() for name, weight in model.named_parameters()}
        for level in (1, 2):
            llm.sleep(level)
            assert any(weight.any() for weight in model.parameters()) == (level == 1)
            llm.wake_up()
            for name, weight in model.named_parameters() if level == 2 else ():  # as a trainer would
                weight.data.copy_(weights[name])
            assert answer(llm, prompt) == before


@pytest.mark.parametrize(
    ("build", "backend"),
    [(tiny_models.mistral, "ascend"), (tiny_models.mistral, "auto"), (tiny_models.gemma2, "auto")],
    ids=["the self-check", "the probe", "flash-attn-npu's first call"],
)
def test_no_check_carries_on_with_a_dead_device(tmp_path, monkeypatch, build, backend):
    build(tmp_path)
    stopped = pytest.raises(DeviceLostError, match="RuntimeError: The Inner error")
    with stopped, FailingQueue(monkeypatch), engine(tmp_path, backend, strict=False, dtype="bfloat16"):
        pass


def test_other_cards_are_opened_before_memory_is_measured(tmp_path, monkeypatch, fresh_process):
    tiny_models.gemma2(tmp_path)
    worker, opened = resolve_name(WORKER), []
    measure = worker.determine_available_memory
    monkeypatch.setattr(torch_npu.npu, "device_count", lambda: 8)
    monkeypatch.setattr(
        worker,
        "determine_available_memory",
        lambda self: opened.append(len(flash_attn_npu_3.masks)) or measure(self),
    )
    with engine(tmp_path, "auto", dtype="bfloat16"):
        assert opened == [8]


@pytest.mark.skipif(HAS_V1_RUNNER, reason="it has no backend on flash-attn-npu")
@pytest.mark.parametrize("fits", [False, True], ids=["PyPI's build", "vllm-ascend's build"])
def test_qwen3_with_speculation_gets_a_backend_that_can_call_the_package(configure, monkeypatch, fits):
    from vllm.v1.attention.selector import get_attn_backend
    from vllm_ascend import platform
    from vllm_ascend.device import hardware_profile
    from vllm_ascend.device.hardware import AscendDeviceType

    from vllm_attn_plugin.kernels.ascend import softcap

    qwen3 = checkpoints.checkpoint("Qwen3ForCausalLM", "qwen3", head_dim=128)
    drafts = {
        "model": configure(qwen3).model_config.model,
        "method": "draft_model",
        "num_speculative_tokens": 2,
    }
    config = configure(qwen3, dtype="bfloat16", speculative_config=drafts)
    a3 = hardware_profile.get_hardware_profile(AscendDeviceType.A3)
    monkeypatch.setattr(platform, "get_current_hardware_profile", lambda: a3)
    if fits:
        monkeypatch.setattr(flash_attn_npu_3, "get_scheduler_metadata", lambda has_softcap: None)
    monkeypatch.setattr(
        f"{ASCEND_PATCHES}.ascend_flash_package.tiling_takes", softcap.tiling_takes.__wrapped__
    )
    with building(config):
        backend = get_attn_backend(128, torch.bfloat16, "auto")
    assert backend.__module__.endswith("flash_attention_v3") == fits
