"""vllm-ascend's model runner, in a worker that needs no NPU."""

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  # vLLM's own stubs for streams and events
from torch_npu.graphs import as_one_launch, on_the_host
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.worker.gpu.spec_decode import speculator
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.workspace import init_workspace_manager
from vllm_ascend.ascend_config import init_ascend_config
from vllm_ascend.ops.triton.sample import categorical_sample
from vllm_ascend.utils import adapt_patch
from vllm_ascend.worker.v2.sample import logprob
from vllm_ascend.worker.v2.spec_decode import rejection_sampler_utils

from tests.platforms.ascend.on_runner import rotary
from vllm_attn_plugin.platforms.cpu.worker import CpuWorker

adapt_patch()
# Triton's interpreter cannot run this kernel, and every test is greedy.
categorical_sample._categorical_sample = lambda logits, *args, **kwargs: logits.argmax(-1)
logprob._LOG_SOFTMAX_VOCAB_BLOCK = 2**14  # the interpreter needs a power of two


def _resample_greedily(sampled, num_sampled, target_logits, _, __, ___, logit_starts, *args, **kwargs):
    """After the accepted drafts comes the target's best token. The interpreter cannot run this kernel."""
    accepted = num_sampled.long()
    best = target_logits[logit_starts[:-1] + accepted].argmax(-1)
    sampled[torch.arange(len(sampled)), accepted] = best.to(sampled.dtype)
    num_sampled += 1


rejection_sampler_utils.resample = _resample_greedily
InterpretedFunction.run = as_one_launch(InterpretedFunction.run)
# A drafter builds the metadata of its later steps inside its capture.
_drafter = speculator.DraftModelSpeculator
_drafter._build_uniform_attn_metadata = on_the_host()(_drafter._build_uniform_attn_metadata)


class Worker(CpuWorker):
    def init_device(self):
        from vllm_ascend.worker.v2.model_runner import NPUModelRunner

        rotary.register(self.vllm_config)
        init_ascend_config(self.vllm_config)
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        init_workspace_manager(self.device)
        self.model_runner = NPUModelRunner(self.vllm_config, self.device)

    def initialize_from_config(self, kv_cache_config):
        self.model_runner.initialize_kv_cache(kv_cache_config)

    def determine_available_memory(self):
        self.model_runner._dummy_run(8, skip_attn=True, is_profile=True)
        return super().determine_available_memory()

    def compile_or_warm_up_model(self):
        self.model_runner._dummy_run(8)  # as an idle data-parallel rank does: attention, but no slots
        if not self.model_config.enforce_eager:
            self.model_runner.capture_model()
        return super().compile_or_warm_up_model()
