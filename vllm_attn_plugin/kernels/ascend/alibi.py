"""ALiBi, as the inference operator's additive bias.

Ascend's manual offers the bias only for padded queries (BSND). So decoding rows share a call as sequences of
one row, and a prompt gets a call for each run of rows whose bias fits `MAX_BIAS_ELEMENTS`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_attn_plugin.kernels.ascend import contract
from vllm_attn_plugin.kernels.ascend.operators import InferenceCall
from vllm_attn_plugin.kernels.ascend.pages import Pages
from vllm_attn_plugin.kernels.ascend.rows import short_and_long
from vllm_attn_plugin.kernels.ascend.task import Launch, Task
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.visibility.pieces import CAUSAL, Pieces

MAX_BIAS_ELEMENTS = 2**25
# Far enough down to leave a key no weight, and finite in float16.
LOWEST_BIAS = -30_000.0


class BiasCall(NamedTuple):
    pages: Pages
    lengths: dict[str, Any]
    positions: torch.Tensor  # float32 [sequences, rows]
    hides_later_keys: bool = False

    def attend(self, operands: Operands) -> torch.Tensor:
        return torch.ops.npu.npu_fused_infer_attention_score_v2(**self._arguments(operands))[0].flatten(0, 1)

    def capture(self, operands: Operands, launch: Launch) -> None:
        launch(Task.of_inference(self._arguments(operands), operands.out.unflatten(0, self.positions.shape)))

    def _arguments(self, operands: Operands) -> dict[str, Any]:
        query, scoring = operands.query, operands.scoring
        assert scoring.alibi_slopes is not None
        key, value, table = self.pages.contiguous(operands.key, operands.value)
        keys = torch.arange(table.shape[1] * key.shape[1], dtype=torch.float32, device=query.device)
        # Measured from each row, so that the keys which matter have small biases, and round least.
        ahead = keys - self.positions[:, None, :, None]
        bias = (ahead.abs() * -scoring.alibi_slopes[:, None, None]).clamp_(min=LOWEST_BIAS)
        return self.lengths | {
            "query": query.contiguous().unflatten(0, self.positions.shape),
            "key": key.flatten(2),
            "value": value.flatten(2),
            "block_table": table,
            "block_size": key.shape[1],
            "pse_shift": bias.to(query.dtype),
            "atten_mask": ahead > 0 if self.hides_later_keys else None,
            "input_layout": "BSND",
            "num_query_heads": query.shape[1],
            "num_key_value_heads": key.shape[2],
            "softmax_scale": scoring.scale,
        }


def bias_calls(
    pieces: Pieces, layer: LayerShape, block_table: torch.Tensor
) -> Iterator[tuple[Pieces, BiasCall]]:
    def call(part: Pieces, places: np.ndarray, masked: bool) -> tuple[Pieces, BiasCall]:
        on_device = to_device(places.reshape(len(part), -1), layer.device, torch.float32)
        lengths = InferenceCall.lengths_of(part.key_lens)
        return part, BiasCall(Pages.of(block_table, part, layer), lengths, on_device, masked)

    short, long = short_and_long(pieces)
    if len(short):
        rows, places = short.single_rows(), short.positions
        most = min(_rows_that_fit(short, layer), contract.MAX_INFERENCE_SEQUENCES)
        for first in range(0, len(rows), most):
            yield call(rows[first : first + most], places[first : first + most], masked=False)
    for index in range(len(long)):
        piece, causal = long[index : index + 1], long.band == CAUSAL
        places, most = piece.positions, _rows_that_fit(piece, layer)
        for first in range(0, len(places), most):
            run = places[first : first + most]
            key_lens = run[-1:] + 1 if causal else piece.key_lens
            part = Pieces(piece.band, piece.sequence, piece.first_row + first, np.array([len(run)]), key_lens)
            yield call(part, run, masked=causal)


def _rows_that_fit(pieces: Pieces, layer: LayerShape) -> int:
    keys = int(pieces.key_lens.max()) + (layer.block_size or 0)
    return max(MAX_BIAS_ELEMENTS // (layer.num_heads * keys), 1)
