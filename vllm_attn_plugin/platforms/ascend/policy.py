"""What `auto` means under vllm-ascend, and what cannot run there."""

from collections.abc import Callable, Iterator
from math import prod
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine import spans
from vllm_attn_plugin.engine.audit.deployed_reading import is_sparse
from vllm_attn_plugin.engine.backend_names import kernel_of
from vllm_attn_plugin.engine.compat import has_prompt_blocks
from vllm_attn_plugin.engine.layers import BuiltLayer, FusedLatent, RotaryTable, Selection
from vllm_attn_plugin.engine.policy import KVCache, Policy
from vllm_attn_plugin.engine.refusals import refusal, refuse
from vllm_attn_plugin.engine.selection import selector
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.positions.rule import Layout
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.platforms.ascend import (
    config_fitting,
    deepseek_v4,
    full_graphs,
    preparation,
    probe_steps,
    release,
    stock,
)

_CONFIG, _QUANTISED_CACHE = "ascend_config", "ascend_quantised_cache"


class AscendPolicy(Policy):
    backend_class = f"{__package__}.backend.Npu{{}}Backend"
    engine_api = ()  # vllm-ascend brings its own allocator
    packages = ("vllm", "vllm-ascend")
    patches = (f"{__package__}.patches",)
    skippable: ClassVar[dict[str, str]] = {
        "ascend_stock_fault": "vllm-ascend's backend serves a layer that it gets wrong",
        "ascend_stock_option": "A kernel of the plugin runs under an option that only vllm-ascend's honours",
        deepseek_v4.COMPRESSED_REFUSAL: "In DeepSeek V4's layers that compress by 4, an image runs causal",
        _CONFIG: "vllm-ascend resets --attention-backend, and may pick a graph mode unfit for our layers",
        _QUANTISED_CACHE: "A checkpoint's C8 cache is served, though its attention ignores windows and spans",
    }
    probes_stock_layers = True
    replaces_drafters = False
    slot_dtype = torch.int32

    def select(self, config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Selection:
        """The least change that makes the layer right: none, a mend in place, or replacing its backend."""
        if not (faults := stock.faults(config, spec)):
            return Selection(None, "vllm-ascend serves it as well as the plugin could")
        described = tuple(fault.description for fault in faults)
        mends = tuple(fault.mend for fault in faults if fault.mend)
        if drafter:
            in_place = tuple(name for name in mends if name != stock.SPAN_STEPS)
            return Selection(None, "vllm-ascend's drafters need its backend", described, in_place)
        if len(mends) == len(faults):
            return Selection(None, "a mend in place makes it right", described, mends)
        if options := list(stock.stock_only_options(config)):
            reason = f"only vllm-ascend's backend supports {' and '.join(options)}"
            return Selection(None, reason, described, mends)
        reason = next(fault.description for fault in faults if not fault.mend)
        return Selection(KERNEL.name, reason, described, lost=_lost(config, KERNEL.name, [spec]))

    def fused_latent(self, config: VllmConfig) -> FusedLatent:
        in_pairs = config.model_config.hf_text_config.model_type == "glm_moe_dsa"
        return FusedLatent(Layout.PAIRS, Layout.PAIRS if in_pairs else Layout.HALVES, release.fixed_top_k())

    def rotary_tables(self, rotary: Any) -> list[RotaryTable]:
        return deepseek_v4.rotary_tables(rotary) or super().rotary_tables(rotary)

    def lost_with(self, config: VllmConfig, kernel: str) -> tuple[str, ...]:
        return _lost(config, kernel, forecast_of(config).specs)

    def takes_prompt_spans(self, config: VllmConfig) -> bool:
        return True  # `ascend_v1_spans` makes the V1 runner pass them too

    def problems(self, config: VllmConfig, selection: Selection) -> Iterator[Exception]:
        yield from deepseek_v4.problems(config)
        yield from _dropped_query_scaling(config)
        if selection.kernel is None:
            for spec, of_kind in forecast_of(config).selections.items():
                yield from _unmended(config, spec, of_kind)
        elif forecast_of(config).kinds:
            # The common checks cover context parallelism.
            covered = list(stock.context_parallel_options(config))
            for option in (each for each in stock.stock_only_options(config) if each not in covered):
                problem = NotImplementedError(
                    f"On Ascend, the {selection.kernel} kernel does not support {option}. {_cure()}, or "
                    "name no kernel, so that vllm-ascend keeps the layers that it can get right."
                )
                yield refusal("ascend_stock_option", problem)

    def layer_problems(self, config: VllmConfig, layer: BuiltLayer, backend: str) -> Iterator[Exception]:
        stays = layer.selection.kernel is None and not (layer.drafter or is_sparse(config.model_config))
        if stays and layer.selection.stock_faults:  # the forecast may have missed these faults
            yield from _unmended(config, layer.spec, layer.selection)
        if has_prompt_blocks(config) and layer.spec.mask.spans:
            problem = NotImplementedError(
                "This model would be wrong, because vllm-ascend runs the blocks of its prompts as causal. "
                "Serve it on another platform."
            )
            yield refusal("ascend_stock_fault", problem)

    def assume_rotary_classes(self, config: VllmConfig) -> None:
        from vllm.model_executor.layers.rotary_embedding import YaRNScalingRotaryEmbedding

        # vllm-ascend's subclass has this default, where vLLM's and transformers' is true.
        YaRNScalingRotaryEmbedding.__init__.__kwdefaults__["truncate"] = False
        if config.model_config.hf_config.model_type == deepseek_v4.MODEL_TYPE:
            deepseek_v4.assume_yarn_in_every_layer()

    def check_config(self, config: VllmConfig, vendor_check: Callable[[], None]) -> None:
        attention, named = config.attention_config, config.attention_config.backend
        config_fitting.keep_images_out_of_graphs(config)
        if not settings.skips(_CONFIG):
            config_fitting.fit_graph_mode(config)
            config_fitting.fit_block_size(config)
        # vllm-ascend would reset `--attention-backend`, which workers need.
        if kernel_of(named) and not settings.skips(_CONFIG):
            attention.backend = None
            vendor_check()
            attention.backend = named
        else:
            vendor_check()
        # Select again: only now has vllm-ascend read the checkpoint's quantisation.
        self._select_for_cache(config)

    def assume_quantisation(self, config: VllmConfig) -> None:
        from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

        model = config.model_config
        description = get_hf_file_to_dict("quant_model_description.json", model.model, model.revision) or {}
        if description.get("kv_cache_type") == "C8":
            config.quant_config = SimpleNamespace(enable_c8_quant=True)
            self._select_for_cache(config)

    def _select_for_cache(self, config: VllmConfig) -> None:
        if getattr(config.quant_config, "enable_c8_quant", False) and not settings.skips(_QUANTISED_CACHE):
            selector.select_kinds(config)
            refuse(self.problems(config, selector.select_model(config)))

    def device_ready(self, config: VllmConfig, device: torch.device) -> None:
        preparation.open_soft_cap_package(config, device)

    def before_cache(self, config: VllmConfig, device: torch.device) -> None:
        preparation.check_layers(config, device)

    def build_metadata(self, config: VllmConfig, builder: Any, layer: Any, step: dict[str, Any]) -> Any:
        return probe_steps.build_metadata(config, builder, layer, step)

    def scratch_cache(self, config: VllmConfig, shape: LayerShape, blocks: int) -> KVCache:
        """A cache in which each page holds a block of keys, then that block's values."""
        rows = (shape.block_size or 0, shape.num_kv_heads)
        sizes = [prod(rows) * size for size in (shape.head_size, shape.value_size)]
        pages = torch.zeros(blocks, sum(sizes), dtype=shape.kv_dtype, device=shape.device)
        return tuple(part.unflatten(1, (*rows, -1)) for part in pages.split(sizes, 1))


def _unmended(config: VllmConfig, spec: LayerSpec, selection: Selection) -> Iterator[Exception]:
    for fault in stock.faults(config, spec):
        if fault.mend is None:
            needs_image = fault.description == stock.IGNORES_SPANS and not spec.mask.bidirectional_prompt
            problem = NotImplementedError(
                f"This model would be wrong, because {fault.description}. It stays on that backend, because "
                f"{selection.reason}. {_cure()}{f', or {spans.TEXT_ONLY}' * needs_image}."
            )
            yield refusal("ascend_stock_fault", problem)


def _dropped_query_scaling(config: VllmConfig) -> Iterator[Exception]:
    """The audit would miss this in Mistral's own format, which transformers does not read."""
    model = config.model_config
    scaling = getattr(model.hf_text_config, "llama_4_scaling", None) if model.use_mla else None
    if scaling and model.max_model_len > (trained := scaling["original_max_position_embeddings"]):
        problem = NotImplementedError(
            f"This model scales its queries from position {trained} on, and vllm-ascend's latent layers do "
            f"not. Pass --max-model-len {trained}."
        )
        yield refusal("ascend_stock_fault", problem)


def _cure() -> str:
    return "Serve it on an A2 or A3 chip" if release.is_310p() else "Leave that out"


def _lost(config: VllmConfig, kernel: str, specs: list[LayerSpec]) -> tuple[str, ...]:
    """The stock features that this kernel costs. Pooling and encoder-decoder models have no full graphs."""
    if config.model_config.runner_type == "pooling" or config.model_config.is_encoder_decoder:
        return ()
    return ("full graphs",) if any(full_graphs.why_not(config, kernel, spec) for spec in specs) else ()
