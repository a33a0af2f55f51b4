"""The metadata of a probe's step, as the platform's runner would hand it to a layer's own builder."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import AttentionType

from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.models.spec import Direction, LayerSpec
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.rule import Visibility


class NotProbedError(Exception):
    """The probe cannot reach this layer. That says nothing of whether the layer is right."""


class ProbeSteps:
    """Makes the metadata for one worker's layers."""

    def __init__(self, runner: Any, config: VllmConfig) -> None:
        self.runner, self.config, self.device = runner, config, runner.device
        self.policy = state_of(config).policy

    def check_reachable(self) -> None:
        parallel = self.config.parallel_config
        if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
            raise NotProbedError("context parallelism spreads its keys over ranks")

    def context(self, metadata: dict[str, Any], rows: int, **options: Any) -> AbstractContextManager:
        """vLLM's forward context for a step, given each layer's metadata."""
        # Pass the other data-parallel ranks' sizes, so that the context does not wait for those ranks.
        sizes = torch.full((self.config.parallel_config.data_parallel_size,), rows, dtype=torch.int32)
        return set_forward_context(
            metadata, self.config, num_tokens=rows, num_tokens_across_dp=sizes, **options
        )

    def metadata(
        self,
        builder: Any,
        layer: Any,
        spec: LayerSpec,
        rules: Sequence[Visibility],
        table: torch.Tensor,
        slots: torch.Tensor,
    ) -> Any:
        """The layer's metadata for a step of `rules`, from only what a runner would know."""
        batch, model = HostBatch.of(rules), self.config.model_config
        starts, rows, keys = (
            torch.tensor(array, dtype=torch.int32)
            for array in (batch.query_starts, batch.query_lens, batch.key_lens)
        )
        is_cross = getattr(layer, "attn_type", None) == AttentionType.ENCODER_DECODER
        lengths = rows if is_cross else keys  # cross attention gets the decoder's lengths in its first step
        positions = torch.cat(
            [torch.arange(end - count, end) for count, end in zip(rows, lengths, strict=True)]
        )
        step: dict[str, Any] = {
            "query_start_loc": starts.to(self.device),
            "query_start_loc_cpu": starts,
            "seq_lens": lengths.to(self.device),
            "seq_lens_cpu_upper_bound": lengths,
            "num_reqs": len(batch),
            "num_actual_tokens": batch.num_rows,
            "max_query_len": int(rows.max()),
            "max_seq_len": int(lengths.max()),
            "block_table_tensor": table,
            "slot_mapping": slots,
            "positions": positions.to(self.device),
            "is_prefilling": (rows > 1) | (rows == lengths),
            "causal": self._causal(spec, batch),
        }
        if is_cross:
            step |= {"encoder_seq_lens": keys.to(self.device), "encoder_seq_lens_cpu": keys.numpy()}
        if model.is_mm_prefix_lm and not model.is_diffusion:
            spans = ([(start, end - 1) for start, end in rule.spans] for rule in rules)
            step["mm_req_doc_ranges"] = dict(enumerate(spans))
        if spec.mask.keeps_prompt:
            step["rswa_prefix_lens"] = torch.tensor(batch.prefix, dtype=torch.int32, device=self.device)
        return self.policy.build_metadata(self.config, builder, layer, step)

    def _causal(self, spec: LayerSpec, batch: HostBatch) -> bool | torch.Tensor:
        if spec.mask.direction is Direction.BY_SEQUENCE:
            return torch.tensor(batch.causal, dtype=torch.int32, device=self.device)
        # Otherwise a runner flags steps as bidirectional only for a `BY_STEP` layer. Any other layer that is
        # not causal, a bidirectional prompt's too, must override the flag itself.
        chooses = spec.mask.direction is Direction.BY_STEP and not spec.mask.bidirectional_prompt
        return bool(batch.causal[0]) or not chooses
