"""What `auto` means under vllm-ascend, and what cannot run there."""

from collections.abc import Iterator
from math import prod
from typing import ClassVar

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin.engine import selection, spans
from vllm_attn_plugin.engine.compat import has_prompt_blocks
from vllm_attn_plugin.engine.model_rules import layer_kinds
from vllm_attn_plugin.engine.policy import KVCache, Policy
from vllm_attn_plugin.engine.record import BuiltLayer
from vllm_attn_plugin.engine.refusals import refusal
from vllm_attn_plugin.engine.treatment import Treatment
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.kernels.route import Choice
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.patching.registry import install, patches_in
from vllm_attn_plugin.platforms.ascend import deepseek_v4, full_graphs, release, stock


class AscendPolicy(Policy):
    backends = f"{__package__}.backend"
    refusals: ClassVar[dict[str, str]] = {
        "ascend_stock_fault": "vllm-ascend's backend serves a layer that it gets wrong",
        "ascend_stock_option": "A kernel of the plugin runs under an option that only vllm-ascend's honours",
        deepseek_v4.COMPRESSED_REFUSAL: "In DeepSeek V4's layers that compress by 4, an image runs causal",
    }
    packages = ("vllm", "vllm-ascend")
    takes_drafters = False

    def install_patches(self) -> None:
        install(*patches_in(f"{__package__}.patches"))

    def treat(self, config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Treatment:
        """The smallest step that is right: none, a correction in place, or taking the layer."""
        if not (faults := stock.faults(config, spec)):
            return Treatment(None, "vllm-ascend serves it as well as the plugin could")
        described = tuple(fault.description for fault in faults)
        corrections = tuple(fault.correction for fault in faults if fault.correction)
        if drafter:
            in_place = tuple(name for name in corrections if name != stock.SPAN_STEPS)
            return Treatment(None, "vllm-ascend's drafters need its backend", described, in_place)
        if len(corrections) == len(faults):
            return Treatment(None, "a correction in place makes it right", described, corrections)
        if options := list(stock.stock_only_options(config)):
            reason = f"only vllm-ascend's backend supports {' and '.join(options)}"
            return Treatment(None, reason, described, corrections)
        reason = next(fault.description for fault in faults if not fault.correction)
        return Treatment(KERNEL.name, reason, described, lost=_lost(config, KERNEL.name, [spec]))

    def lost_with(self, config: VllmConfig, kernel: str) -> tuple[str, ...]:
        return _lost(config, kernel, [kind.spec for kind in layer_kinds(config)])

    def problems(self, config: VllmConfig, choice: Choice) -> Iterator[Exception]:
        yield from deepseek_v4.problems(config)
        if choice.kernel is None:
            for kind in layer_kinds(config):
                yield from _uncorrected(config, kind.spec)
        elif layer_kinds(config):
            # The common checks cover context parallelism.
            covered = list(stock.context_parallel_options(config))
            for option in (each for each in stock.stock_only_options(config) if each not in covered):
                problem = NotImplementedError(
                    f"On Ascend, the {choice.kernel} kernel does not support {option}. {_cure()}, or name no "
                    "kernel, so that vllm-ascend keeps the layers that it can get right."
                )
                yield refusal("ascend_stock_option", problem)

    def layer_problems(self, config: VllmConfig, layer: BuiltLayer, backend: str) -> Iterator[Exception]:
        if has_prompt_blocks(config) and layer.spec.mask.spans:
            problem = NotImplementedError(
                "This model would be wrong, because vllm-ascend runs the blocks of its prompts as causal. "
                "Serve it on another platform."
            )
            yield refusal("ascend_stock_fault", problem)

    def scratch_cache(self, config: VllmConfig, shape: LayerShape, blocks: int) -> KVCache:
        """Each page holds a block of keys, then that block's values."""
        rows = (shape.block_size or 0, shape.num_kv_heads)
        sizes = [prod(rows) * size for size in (shape.head_size, shape.value_size)]
        pages = torch.zeros(blocks, sum(sizes), dtype=shape.kv_dtype, device=shape.device)
        return tuple(part.unflatten(1, (*rows, -1)) for part in pages.split(sizes, 1))


def _uncorrected(config: VllmConfig, spec: LayerSpec) -> Iterator[Exception]:
    for fault in stock.faults(config, spec):
        if fault.correction is None:
            needs_image = fault.description == stock.IGNORES_SPANS and not spec.mask.bidirectional_prompt
            problem = NotImplementedError(
                f"This model would be wrong, because {fault.description}. It stays on that backend, because "
                f"{selection.treat(config, spec).reason}. {_cure()}{f', or {spans.TEXT_ONLY}' * needs_image}."
            )
            yield refusal("ascend_stock_fault", problem)


def _cure() -> str:
    return "Serve it on an A2 or A3 chip" if release.is_310p() else "Leave that out"


def _lost(config: VllmConfig, kernel: str, specs: list[LayerSpec]) -> tuple[str, ...]:
    """vllm-ascend itself keeps pooling and encoder-decoder models out of full graphs."""
    if config.model_config.runner_type == "pooling" or config.model_config.is_encoder_decoder:
        return ()
    return ("full graphs",) if any(full_graphs.why_not(config, kernel, spec) for spec in specs) else ()
