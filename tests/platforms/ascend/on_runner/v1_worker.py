"""The V1 model runner of vllm-ascend's stable release, in a worker that needs no NPU."""

from unittest.mock import MagicMock

import torch
import torch_npu
import triton.language.extra
import vllm.v1.worker.cpu.shm  # noqa: F401  # vLLM's own stubs for streams and events
from vllm.config import set_current_vllm_config
from vllm.v1.worker import gpu_worker, worker_base
from vllm.v1.worker.workspace import init_workspace_manager
from vllm_ascend import ascend_config, utils
from vllm_ascend.sample import rejection_sampler

from tests.platforms.ascend.on_runner import rotary

triton.language.extra.cann = MagicMock()  # the candidates after 0.23 reach it as an attribute
utils.adapt_patch()
torch._dynamo.config.disable = True  # vLLM compiles a few helpers for the platform's device
torch_npu._C = MagicMock(_weak_ref_tensor=lambda tensor: tensor)
rejection_sampler.HAS_TRITON = False  # its torch forms, as the interpreter cannot run the others


class Worker(gpu_worker.Worker):
    def init_device(self):
        from vllm_ascend.attention import attention_v1
        from vllm_ascend.attention import utils as attention_utils
        from vllm_ascend.compilation import acl_graph
        from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

        # The release expects one engine to a process.
        utils._HAS_LAYER_IDX = attention_v1._ATTN_KEYS_BUFFER = None
        acl_graph._graph_params = acl_graph._draft_graph_params = None
        attention_utils.needs_layer_aware_fia_graph_replay.cache_clear()
        ascend_config.init_ascend_config(self.vllm_config)
        rotary.register(self.vllm_config)
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, 0, "gloo"
        )
        init_workspace_manager(self.device)
        self.model_runner = NPUModelRunner(self.vllm_config, self.device)
        # It ties graphs to torch.compile, which needs CANN.
        self.model_runner.use_aclgraph = self.compilation_config.cudagraph_mode.has_full_cudagraphs()

    def load_model(self, **options):
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.load_model()

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, kv_cache_config):
        self.model_runner.initialize_kv_cache(kv_cache_config)

    def compile_or_warm_up_model(self):
        if self.model_runner.use_aclgraph:
            self.model_runner.capture_model()
        return worker_base.CompilationTimes(0.0, 0.0)

    def shutdown(self):
        pass
