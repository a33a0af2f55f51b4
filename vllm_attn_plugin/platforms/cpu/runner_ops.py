"""The CPU runner's bookkeeping operators, in torch: the official wheel lacks their C++ forms.

`idx_mapping` gives each batch row's slot in the runner's per-request state. The runner refuses
speculative decoding, so each request samples at most one token per step.
"""

import torch
from torch import Tensor


def _scheduled(idx_mapping: Tensor, query_start_loc: Tensor) -> tuple[Tensor, Tensor]:
    """For each scheduled token, its request's slot and its offset in that request's query."""
    starts = query_start_loc[: len(idx_mapping) + 1].long()
    row = torch.repeat_interleave(starts.diff())
    return idx_mapping[row].long(), torch.arange(len(row)) - starts[row]


def _tokens_at(all_token_ids: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
    return all_token_ids[slots, positions.clamp(max=all_token_ids.shape[1] - 1)]


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Feed prefilling requests their next slice. `next_prefill_tokens` is unused: only drafters need it."""
    slots, offsets = _scheduled(idx_mapping, query_start_loc)
    computed, inputs = num_computed_tokens[slots], input_ids[: len(slots)]
    inputs.copy_(
        torch.where(
            computed < prefill_len[slots], _tokens_at(all_token_ids, slots, computed + offsets), inputs
        )
    )


def prepare_pos_seq_lens_cpu(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    slots, offsets = _scheduled(idx_mapping, query_start_loc)
    pos[: len(slots)] = num_computed_tokens[slots] + offsets
    count = len(idx_mapping)
    seq_lens[:count] = num_computed_tokens[idx_mapping] + query_start_loc[: count + 1].diff()
    seq_lens[count:] = 0


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    slots, offsets = _scheduled(idx_mapping, query_start_loc)
    computed, axes = num_computed_tokens[slots], len(positions)
    stored = _tokens_at(prefill_positions, slots * axes + torch.arange(axes)[:, None], computed + offsets)
    generated = computed + offsets + prefill_delta[slots]
    positions[:, : len(slots)] = torch.where(computed < prefill_lens[slots], stored, generated)


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Feed decoding requests their last sampled token. Returns each request's last row."""
    count = len(idx_mapping)
    if num_logits != count or num_new_sampled_tokens != 1:
        raise NotImplementedError("The CPU platform samples exactly one token per request and step.")
    last_rows = query_start_loc[1 : count + 1].long() - 1
    decoding = seq_lens[:count] > prefill_len[idx_mapping]
    input_ids[last_rows[decoding]] = last_sampled_tokens.flatten()[idx_mapping[decoding]].to(input_ids.dtype)
    return last_rows


def gather_block_table_cpu(
    block_table: Tensor, output: Tensor, idx_mapping: Tensor, num_blocks: Tensor, num_reqs_padded: int
) -> None:
    used = num_blocks[idx_mapping]
    width = int(used.max()) if len(used) else 0
    output[: len(used), :width] = block_table[idx_mapping, :width] * (torch.arange(width) < used[:, None])
    output[len(used) : num_reqs_padded] = 0


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    slot_mapping.fill_(pad_slot_id)
    if mapping_enabled:
        slots, _ = _scheduled(idx_mapping, query_start_loc)
        positions = positions[: len(slots)]
        blocks = block_table[slots, positions // block_size].long()
        slot_mapping[: len(slots)] = blocks * block_size + positions % block_size


def post_update_cpu(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    """Record what was sampled and computed. A negative slot is a request that has gone."""
    count, present = len(idx_mapping), idx_mapping >= 0
    sampled = present & (num_sampled[:count] > 0)
    slots, tokens = idx_mapping[sampled].long(), sampled_tokens[:count, 0][sampled]
    last_sampled_tokens.view(-1)[slots] = tokens.to(last_sampled_tokens.dtype)
    # The token that fills the model's context is returned, but has no place in its history.
    fits = total_len[slots] < all_token_ids.shape[1]
    all_token_ids[slots[fits], total_len[slots[fits]]] = tokens[fits].to(all_token_ids.dtype)
    total_len[slots] += 1
    if output_bin_counts is not None:
        output_bin_counts[slots, tokens] += 1
    scheduled = 0 if query_start_loc is None else query_start_loc[: count + 1].diff()
    num_computed_tokens[idx_mapping[present]] += (scheduled - num_rejected[:count])[present]


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """The token that follows each scheduled one."""
    slots, offsets = _scheduled(idx_mapping, query_start_loc)
    following = torch.zeros(num_tokens, dtype=torch.int64)
    following[: len(slots)] = _tokens_at(all_token_ids, slots, num_computed_tokens[slots] + offsets + 1)
    return following


OPERATORS = (
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    post_update_cpu,
    get_prompt_logprobs_token_ids_cpu,
)
