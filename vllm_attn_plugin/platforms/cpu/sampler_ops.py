"""The CPU runner's sampling operators, in torch: the official wheel lacks their C++ forms."""

import numpy as np
import torch
from torch import Tensor


def gumbel_sample_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Sample a token for each row. Its noise depends on its request's seed and position, never its batch."""
    tokens = torch.from_numpy(logits.float().numpy().argmax(-1))
    temperatures = temperature[expanded_idx_mapping]
    for row in temperatures.nonzero().flatten().tolist():
        key = (int(seeds[expanded_idx_mapping[row]]) % 2**64, int(positions[row]), int(is_drafting))
        noise = torch.from_numpy(np.random.default_rng(key).gumbel(size=logits.shape[1]))
        scores = logits[row].double() / (temperatures[row] if apply_temperature else 1)
        tokens[row] = (scores + noise).argmax()
    return tokens


def apply_logit_bias_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    """Keep only the allowed tokens, add the biases, then hide stop tokens until `min_tokens`."""
    for row, slot, position in zip(logits, expanded_idx_mapping.tolist(), positions.tolist(), strict=False):
        if len(allowed := allowed_token_ids[slot, : num_allowed_token_ids[slot]]):
            kept = row[allowed]
            row.fill_(-torch.inf)[allowed] = kept
        biased = slice(int(num_logit_bias[slot]))
        row[logit_bias_token_ids[slot, biased]] += logit_bias[slot, biased]
        if position + 1 < min_lens[slot]:
            stops = stop_token_ids[slot, : num_stop_token_ids[slot]]
            hidden = row[stops]
            row[stops] = -torch.inf
            # A grammar that allows nothing but stopping outranks `min_tokens`.
            if check_all_masked_rows and restore_when_all_masked[slot] and row.isneginf().all():
                row[stops] = hidden


OPERATORS = (gumbel_sample_cpu, apply_logit_bias_cpu)
