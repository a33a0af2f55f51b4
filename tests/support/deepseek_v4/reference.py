"""DeepSeek V4.1's text model on one whole sequence, from the equations of DeepSeek's inference code.

It has no cache, no Engram, none of their rounding, and nothing of vLLM or of the plugin.
"""

from dataclasses import dataclass, field
from math import ceil, floor, log, pi
from typing import Any

import torch
from torch.nn.functional import normalize, rms_norm, silu, softplus

from tests.support.deepseek_v4.checkpoints import IMAGE_TOKEN


@dataclass
class V41Reference:
    config: Any
    weights: dict
    window: int = 128
    images_see_ahead: bool = False  # the rule of V4 Vision-Exp, which V4.1 must not follow
    shared: dict = field(default_factory=dict)  # what a layer leaves for later ones

    def logits(self, ids, image=None):
        """`image` is the tower's output."""
        config, states = self.config, self.weights["embed.weight"][ids]
        self.in_image = ids == IMAGE_TOKEN
        if image is not None:
            states[self.in_image] = image
        streams, gathering = states[:, None].repeat(1, 4, 1), torch.eye(4)[:1]
        for index in range(config.num_hidden_layers):
            for part, run in (("attn", self.attention), ("ffn", self.experts)):
                layer = f"layers.{index}."
                next_gathering, spreading, carrying = self.mixes(streams, f"{layer}hc_{part}")
                states = self.norm((gathering[..., None] * streams).sum(1), f"{layer}{part}_norm")
                added = run(states, index, f"{layer}{part}.")
                streams, gathering = (
                    carrying.mT @ streams + spreading[..., None] * added[:, None],
                    next_gathering,
                )
        return self.linear(self.norm((gathering[..., None] * streams).sum(1), "norm"), "head")

    def mixes(self, streams, name):
        flat, eps = streams.flatten(1), self.config.hc_eps
        mixes = rms_norm(flat, flat.shape[1:], eps=self.config.rms_norm_eps) @ self.weights[f"{name}_fn"].T
        scales = self.weights[f"{name}_scale"].repeat_interleave(torch.tensor([4, 4, 16]))
        gathering, spreading, carrying = (mixes * scales + self.weights[f"{name}_base"]).split([4, 4, 16], 1)
        carrying = carrying.view(-1, 4, 4).softmax(2) + eps
        for axis in [1] + [2, 1] * (self.config.hc_sinkhorn_iters - 1):
            carrying = carrying / (carrying.sum(axis, keepdim=True) + eps)
        return gathering.sigmoid() + eps, 2 * spreading.sigmoid(), carrying

    def attention(self, states, index, at):
        config, ratio, rows = self.config, self.config.compress_ratios[index], torch.arange(len(states))
        angles = rows[:, None] * self.frequencies(ratio > 0)
        low = self.norm(self.linear(states, f"{at}wq_a"), f"{at}q_norm")
        query = turned(self.linear(low, f"{at}wq_b").unflatten(1, (-1, 512)), angles)
        vectors = turned(self.norm(self.linear(states, f"{at}wkv"), f"{at}kv_norm"), angles)
        seen = (rows <= rows[:, None]) & (rows > rows[:, None] - self.window)
        if self.images_see_ahead:
            seen |= self.in_image & self.in_image[:, None]
        if index in config.kv_source_layer_ids:
            self.pool(states, ratio, angles, at)
        if index in config.index_source_layer_ids:
            self.choose(states, low, index, angles, at)
        if ratio:
            vectors = torch.cat([vectors, self.shared["groups"]])
            seen = torch.cat([seen, self.shared["chosen"]], 1)
        mass = (query.double() @ vectors.double().T / 512**0.5).exp() * seen[:, None]
        out = (
            mass / (mass.sum(2, keepdim=True) + self.weights[f"{at}attn_sink"].exp()[:, None])
        ).float() @ vectors
        parts = turned(out, -angles).flatten(1).chunk(config.o_groups, 1)
        matrices = self.weights[f"{at}wo_a.weight"].chunk(config.o_groups)
        return self.linear(torch.cat([a @ b.T for a, b in zip(parts, matrices, strict=True)], 1), f"{at}wo_b")

    def pool(self, states, ratio, angles, at):
        count = len(states) // ratio
        members, first = states[: count * ratio].unflatten(0, (count, ratio)), angles[::ratio][:count]
        gates = self.linear(members, f"{at}compressor.wgate").softmax(1) if ratio > 1 else 1
        latents = self.norm(
            (self.linear(members, f"{at}compressor.wkv") * gates).sum(1), f"{at}compressor.norm"
        )
        keys = self.norm(self.linear(latents, f"{at}indexer.wk"), f"{at}indexer.k_norm")
        self.shared |= {"groups": turned(latents, first), "index keys": turned(keys, first)}

    def choose(self, states, low, index, angles, at):
        config, keys = self.config, self.shared["index keys"]
        query = turned(self.linear(low, f"{at}indexer.wq_b").unflatten(1, (-1, 128)), angles)
        scores = ((query @ keys.T).relu() * self.linear(states, f"{at}indexer.weights_proj")[..., None]).sum(
            1
        )
        complete = torch.arange(1, len(states) + 1)[:, None] // config.compress_ratios[index]
        scores[torch.arange(len(keys)) >= complete] = -torch.inf
        blocks = torch.arange(len(keys)) // config.candidate_block_size
        if index == config.candidate_source_layer_id:
            tops = torch.stack([part.amax(1) for part in scores.split(config.candidate_block_size, 1)], 1)
            tops[blocks.unique() == (complete - 1) // config.candidate_block_size] = torch.inf
            self.shared["candidates"] = highest(tops, config.candidate_topk_blocks)[:, blocks]
        elif index > config.candidate_source_layer_id:
            scores[~self.shared["candidates"]] = -torch.inf
        self.shared["chosen"] = highest(scores, config.index_topk)

    def experts(self, states, index, at):
        config, scores = self.config, softplus(self.linear(states, f"{at}gate")).sqrt()
        bias = self.weights[f"{at}gate.bias_vl"].where(self.in_image[:, None], self.weights[f"{at}gate.bias"])
        shares = normalize(scores * highest(scores + bias, config.num_experts_per_tok), p=1)
        routed = (
            share[:, None] * self.expert(states, f"{at}experts.{n}") for n, share in enumerate(shares.T)
        )
        return self.expert(states, f"{at}shared_experts") + config.routed_scaling_factor * sum(routed)

    def expert(self, states, name):
        limit = self.config.swiglu_limit
        gate = silu(self.linear(states, f"{name}.w1").clamp(max=limit))
        return self.linear(gate * self.linear(states, f"{name}.w3").clamp(-limit, limit), f"{name}.w2")

    def frequencies(self, has_groups):
        base, yarn = (
            self.config.compress_rope_theta if has_groups else self.config.rope_theta,
            self.config.rope_scaling,
        )
        plain = base ** -(torch.arange(32) / 32)
        fast, slow = (
            32 * log(yarn["original_max_position_embeddings"] / (2 * pi * yarn[turns])) / log(base)
            for turns in ("beta_fast", "beta_slow")
        )
        first, last = max(floor(fast), 0), min(ceil(slow), 63)
        ramp = ((torch.arange(32) - first) / (last - first)).clamp(0, 1)
        return plain.lerp(plain / yarn["factor"], ramp) if has_groups else plain

    def linear(self, states, name):
        return states @ self.weights[f"{name}.weight"].T

    def norm(self, states, name):
        return rms_norm(states, states.shape[-1:], self.weights[f"{name}.weight"], self.config.rms_norm_eps)


def turned(vectors, angles):
    angles = angles.view(len(vectors), *[1] * (vectors.dim() - 2), 32)
    even, odd = vectors[..., -64::2], vectors[..., -63::2]
    pairs = [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()]
    return torch.cat([vectors[..., :-64], torch.stack(pairs, -1).flatten(-2)], -1)


def highest(scores, count):
    columns = scores.topk(min(count, scores.shape[1])).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, columns, True) & (scores > -torch.inf)
