"""What `auto` means on a machine with no accelerator, and what cannot run there."""

from collections.abc import Iterable, Iterator

from vllm.config import VllmConfig

from vllm_attn_plugin.engine import compat
from vllm_attn_plugin.engine.layers import Selection
from vllm_attn_plugin.engine.policy import Policy
from vllm_attn_plugin.engine.selection.selector import select_model
from vllm_attn_plugin.kernels.latent.kernels import LATENT_KERNELS
from vllm_attn_plugin.models.spec import LayerSpec

_TORCH = Selection("torch", "this host has no accelerator")
UNSERVED = ("deepseek_v4", "deepseek_v41")


class CpuPolicy(Policy):
    worker_patches = (f"{__package__}.patches",)
    has_stock_backend = False
    probes_stock_layers = True

    def select(self, config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Selection:
        return _TORCH

    def select_model(self, selections: Iterable[Selection]) -> Selection:
        return _TORCH

    def select_latent(self, config: VllmConfig, spec: LayerSpec) -> Selection:
        named = select_model(config)
        return named if named.kernel in LATENT_KERNELS else _TORCH

    def problems(self, config: VllmConfig, selection: Selection) -> Iterator[Exception]:
        yield from runner_problems(config)
        selected = config.attention_config.backend
        if selection.kernel is None and selected is None:
            yield ValueError(
                f"No attention backend can serve this model on the CPU, because {selection.reason}. "
                "Serve it on an accelerator."
            )
        elif selection.kernel is None and selected.get_path().startswith("vllm."):
            yield ValueError(
                f"--attention-backend {selected.name} needs kernels that this vLLM build lacks on the CPU. "
                "Leave the flag out, or use PLUGIN_TORCH."
            )


def runner_problems(config: VllmConfig) -> Iterator[Exception]:
    """Yield an error for each thing that stops the model on the CPU, whatever its attention."""
    if problem := compat.unsupported_engine(compat.CPU_RUNNER_API, "serve on the CPU"):
        yield compat.UnsupportedEngineError(problem)
    if config.model_config.hf_config.model_type in UNSERVED:
        yield NotImplementedError(
            "The CPU platform of vllm-attn-plugin lacks the hyper-connections and routers of DeepSeek V4 and "
            "V4.1. Serve this model on an accelerator, and pass --platform to `vllm-attn explain`."
        )
    if config.model_config.is_moe and (config.model_config.quantization or config.lora_config):
        yield NotImplementedError(
            "The CPU platform of vllm-attn-plugin runs mixture-of-experts layers only with unquantised "
            "weights and without LoRA. Use such a checkpoint, with any adapter merged into it."
        )
