"""A subclass of vLLM's layer that projects, pools and chooses in torch, with float32 caches."""

import torch
from torch.nn.functional import linear, pad, rms_norm
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend

from vllm_attn_plugin.engine.backend.latent import TorchLatentBackend
from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed, slots_of
from vllm_attn_plugin.kernels.latent.choice import best, index_scores
from vllm_attn_plugin.kernels.latent.formats import read_vectors, write_vectors
from vllm_attn_plugin.kernels.latent.kernels import latent_kernel


class PackedBackend(TorchLatentBackend):
    """With V4's own layout, in which a block holds pages of any size. Others grow a block to 8,192 tokens."""

    supported_kv_cache_layouts = DeepseekV4IndexerBackend.supported_kv_cache_layouts

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec=None):
        return [MultipleOf(1)]


class Pages:
    """One sequence's part of a layer's cache."""

    def __init__(self, owner, sequence):
        self.cache = owner.kv_cache
        self.table = step_of(owner).block_table[sequence, None]

    def slots(self, numbers):
        return slots_of(numbers.reshape(1, -1), self.table, self.cache.shape[1]).view(numbers.shape)

    def read(self, numbers):
        return read_vectors(self.cache, self.slots(numbers))

    def write(self, numbers, vectors):
        write_vectors(self.cache, self.slots(numbers), vectors)


def step_of(owner):
    return get_forward_context().attn_metadata[owner.prefix]


def pooled(compressor, sequence, states, positions):
    """The groups that these rows complete, and their vectors before rotation."""
    ratio, width = compressor.compress_ratio, compressor.head_dim
    rows = linear(states, compressor.fused_wkv_wgate.weight.float())
    groups = positions[(positions + 1) % ratio == 0] // ratio
    if ratio == 1:
        return groups, compressor.norm(rows)
    pages, members = Pages(compressor.state_cache, sequence), groups[:, None] * ratio + torch.arange(ratio)
    if ratio == 2:  # V4.1 keeps a sequence's open group in a ring
        ring = pages.cache[pages.table[0, 0]]
        since_last = torch.cat([ring[(positions[:1] - 1) % len(ring)], rows])
        values, gates = since_last[members - positions[0] + 1].chunk(2, -1)
        ring[positions[-1] % len(ring)] = rows[-1]
    else:
        pages.write(positions, rows)
        values, gates = pages.read(members).chunk(2, -1)
        gates = gates + compressor.ape
    if ratio == 4:  # the group before joins in, through the first half of its channels
        earlier, earlier_gates = pages.read((members - ratio).clamp(min=0)).chunk(2, -1)
        earlier_gates = (earlier_gates + compressor.ape).masked_fill((members < ratio)[..., None], -torch.inf)
        values = torch.cat([earlier[..., :width], values[..., width:]], 1)
        gates = torch.cat([earlier_gates[..., :width], gates[..., width:]], 1)
    return groups, compressor.norm((values * gates.softmax(1)).sum(1))


class InTorch:
    """Mixed into vLLM's `DeepseekV4Attention`, of either version."""

    backend_cls = swa_backend_cls = PackedBackend
    use_fp8_ds_mla_layout = False
    kernel = "torch"

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.is_v41 = hasattr(self, "compressed_cache_prefix")
        self.has_groups = self.compress_ratio > (0 if self.is_v41 else 1)
        self.kv_cache_torch_dtype = self.swa_cache_layer.dtype = torch.float32
        if self.indexer is not None:
            self.indexer.k_cache.dtype, self.indexer.k_cache.head_dim = torch.float32, self.indexer.head_dim
        for module in self.modules():
            if hasattr(module, "get_attn_backend"):
                module.get_attn_backend = lambda: PackedBackend

    @classmethod
    def get_padded_num_q_heads(cls, heads):
        return heads

    def forward(self, positions, states, llama_4_scaling=None):
        if not isinstance(get_forward_context().attn_metadata, dict):
            return torch.zeros_like(states)
        low, vectors = self.fused_wqa_wkv(states)[0].split([self.q_lora_rank, self.head_dim], -1)
        query = self.wq_b(low := self.q_norm(low)).unflatten(1, (self.n_local_heads, -1))
        query = self.rotated(
            query if self.is_v41 else rms_norm(query, query.shape[2:], eps=self.eps), positions
        )
        step, vectors = step_of(self.swa_cache_layer), self.rotated(self.kv_norm(vectors), positions)
        write_vectors(self.swa_cache_layer.kv_cache, step.slot_mapping, vectors)
        for sequence in step.sequences.unique().tolist() if self.has_groups else ():
            rows, fresh = step.sequences == sequence, None
            if self.compressor is not None:
                groups, latents = fresh = pooled(self.compressor, sequence, states[rows], positions[rows])
                Pages(self, sequence).write(groups, self.rotated(latents, groups * self.compress_ratio))
            if self.indexer is not None:
                self.choose(sequence, rows.nonzero()[:, 0], states[rows], low[rows], positions[rows], fresh)
        self.forward_mqa(query, vectors, positions, out := torch.empty_like(query))
        return self._o_proj(out, positions)

    def forward_mqa(self, query, vectors, positions, out):
        lists = [(self.swa_cache_layer, (positions[:, None] - torch.arange(self.window_size)).clamp(min=-1))]
        if self.has_groups:
            owner = self._static_forward_context[self.compressed_cache_prefix] if self.is_v41 else self
            complete = (positions[:, None] + 1) // self.compress_ratio
            chosen = self.topk_indices_buffer[: len(query)]
            groups = torch.arange(int(complete.max()) + 1) if self.compress_ratio == 128 else chosen
            lists.append((owner, groups.where(groups < complete, -1)))
        sources = []
        for owner, numbers in lists:
            step, cache = step_of(owner), owner.kv_cache
            sources.append(Listed(cache, slots_of(numbers, step.block_table[step.sequences], cache.shape[1])))
        call = LatentCall(query, tuple(sources), self.scale, self.head_dim, self.attn_sink.detach())
        out.copy_(latent_kernel(self.kernel)(call))

    def choose(self, sequence, rows, states, low, positions, fresh):
        indexer, ratio = self.indexer, self.compress_ratio
        pages, operator = Pages(indexer.k_cache, sequence), indexer.indexer_op
        if not self.is_v41:
            groups, keys = pooled(indexer.compressor, sequence, states, positions)
            pages.write(groups, self.rotated(keys, groups * ratio))
        elif indexer.owns_k:
            groups, latents = fresh
            pages.write(
                groups, self.rotated(indexer.k_norm(linear(latents, indexer.wk.weight)), groups * ratio)
            )
        numbers, complete = torch.arange((positions[-1] + 1) // ratio), (positions[:, None] + 1) // ratio
        query = self.rotated(indexer.wq_b(low)[0].unflatten(1, (indexer.n_head, -1)), positions)
        scores = index_scores(query, indexer.weights_proj(states)[0], pages.read(numbers))
        scores.masked_fill_(numbers >= complete, -torch.inf)
        if (candidates := operator.candidate_blocks) is not None and len(numbers):
            size = operator.candidate_block_size
            if operator.candidate_write:
                blocks = (
                    pad(scores, (0, -len(numbers) % size), value=-torch.inf).unflatten(1, (-1, size)).amax(2)
                )
                is_newest = torch.arange(blocks.shape[1]) == (complete - 1) // size
                candidates[rows] = best(blocks.masked_fill(is_newest, torch.inf), candidates.shape[1])
            else:
                scores.masked_fill_((candidates[rows, :, None] != numbers // size).all(1), -torch.inf)
        self.topk_indices_buffer[rows] = best(scores, self.topk_indices_buffer.shape[1]).where(
            torch.arange(self.topk_indices_buffer.shape[1]) < indexer.topk_tokens, -1
        )

    def rotated(self, vectors, positions, sign=1):
        table = self.rotary_emb.cos_sin_cache[positions]
        cos, sin = table.view(len(vectors), *[1] * (vectors.dim() - 2), 64).chunk(2, -1)
        pairs = torch.view_as_complex(vectors[..., -64:].unflatten(-1, (32, 2)).contiguous())
        turned = torch.view_as_real(pairs * torch.complex(cos, sign * sin)).flatten(-2)
        return torch.cat([vectors[..., :-64], turned], -1)

    def _o_proj(self, out, positions):
        grouped = self.rotated(out, positions, -1).view(len(out), self.n_local_groups, -1)
        weight = self.wo_a.weight.view(self.n_local_groups, self.o_lora_rank, -1)
        return self.wo_b(torch.einsum("tgd,grd->tgr", grouped, weight).flatten(1))
