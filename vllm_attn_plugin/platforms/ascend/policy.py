"""What `auto` means under vllm-ascend, and what cannot run there."""

from collections.abc import Iterator
from math import prod
from typing import ClassVar

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin.engine import selection
from vllm_attn_plugin.engine.model_rules import layer_kinds
from vllm_attn_plugin.engine.policy import KVCache, Policy
from vllm_attn_plugin.engine.refusals import refusal
from vllm_attn_plugin.engine.treatment import Treatment
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.kernels.ascend.limits import suits_inference
from vllm_attn_plugin.kernels.route import Choice
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.patching.registry import install, patches_in
from vllm_attn_plugin.platforms.ascend import release, stock

_FULL_GRAPHS = "full graphs"


class AscendPolicy(Policy):
    backends = f"{__package__}.backend"
    refusals: ClassVar[dict[str, str]] = {
        "ascend_stock_fault": "vllm-ascend's backend serves a layer that it gets wrong",
        "ascend_stock_option": "A kernel of the plugin runs under an option that only vllm-ascend's honours",
    }

    def install_patches(self) -> None:
        install(*patches_in(f"{__package__}.patches"))

    def treat(self, config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Treatment:
        """The smallest step that is right: none, a correction in place, or taking the layer."""
        faults = stock.faults(config, spec)
        if drafter:  # it only proposes, and vllm-ascend's drafters work with no other backend
            faults = [
                each._replace(correction=None) if each.correction == stock.SPAN_STEPS else each
                for each in faults
            ]
        if not faults:
            return Treatment(None, "vllm-ascend serves it as well as the plugin could")
        described = tuple(fault.description for fault in faults)
        corrections = tuple(fault.correction for fault in faults if fault.correction)
        if len(corrections) == len(faults):
            return Treatment(None, "a correction in place makes it right", described, corrections)
        reason = next(fault.description for fault in faults if not fault.correction)
        if drafter:
            return Treatment(
                None, "a drafter's faults only lower its acceptance rate", described, corrections
            )
        if options := list(stock.stock_only_options(config)):
            reason = f"only vllm-ascend's backend supports {' and '.join(options)}"
            return Treatment(None, reason, described, corrections)
        return Treatment(KERNEL.name, reason, described, lost=self._lost_by(config, spec))

    def lost_with(self, config: VllmConfig, kernel: str) -> tuple[str, ...]:
        if kernel != KERNEL.name:
            return (_FULL_GRAPHS,)
        return max((self._lost_by(config, kind.spec) for kind in layer_kinds(config)), default=())

    def _lost_by(self, config: VllmConfig, spec: LayerSpec) -> tuple[str, ...]:
        layer = spec.shape(KERNEL, torch.device("cpu"))
        replays = release.has_file("compilation/updatable_graph.py") and KERNEL.replays_in_graphs
        in_place = suits_inference(layer) and KERNEL.refusal(layer, spec.features) is None
        return () if not spec.cached or (replays and in_place) else (_FULL_GRAPHS,)

    def problems(self, config: VllmConfig, choice: Choice) -> Iterator[Exception]:
        if choice.kernel is None:
            for kind in layer_kinds(config):
                yield from _uncorrected(config, kind.spec)
        elif _has_dense_layers(config):
            # The common checks cover context parallelism.
            covered = list(stock.context_parallel_options(config))
            for option in (each for each in stock.stock_only_options(config) if each not in covered):
                problem = NotImplementedError(
                    f"On Ascend, the {choice.kernel} kernel does not support {option}. {_cure()}, or name no "
                    "kernel, so that vllm-ascend keeps the layers that it can get right."
                )
                yield refusal("ascend_stock_option", problem)

    def scratch_cache(self, config: VllmConfig, shape: LayerShape, blocks: int) -> KVCache:
        """Each page holds a block of keys, then that block's values."""
        rows = (shape.block_size or 0, shape.num_kv_heads)
        sizes = [prod(rows) * size for size in (shape.head_size, shape.value_size)]
        pages = torch.zeros(blocks, sum(sizes), dtype=shape.kv_dtype, device=shape.device)
        return tuple(part.unflatten(1, (*rows, -1)) for part in pages.split(sizes, 1))


def _uncorrected(config: VllmConfig, spec: LayerSpec) -> Iterator[Exception]:
    for fault in stock.faults(config, spec):
        if fault.correction is None:
            problem = NotImplementedError(
                f"This model would be wrong, because {fault.description}. It stays on that backend, because "
                f"{selection.treat(config, spec).reason}. {_cure()}."
            )
            yield refusal("ascend_stock_fault", problem)


def _cure() -> str:
    return "Serve it on an A2 or A3 chip" if release.is_310p() else "Leave that out"


def _has_dense_layers(config: VllmConfig) -> bool:
    """An MLA model's drafter can be dense."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return bool(layer_kinds(config) or (draft and not draft.use_mla))
