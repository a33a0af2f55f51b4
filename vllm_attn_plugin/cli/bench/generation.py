"""Whole-model generation on the CPU: vLLM through the plugin, against transformers. Both are greedy."""

import os
from functools import cache, partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.bench.contest import Contest, Peer, TimedCall, Workload
from vllm_attn_plugin.cli.bench.problem import spread
from vllm_attn_plugin.cli.machine import load_vllm
from vllm_attn_plugin.kernels.base import Kernel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def _engine(kernel: str) -> Any:
    os.environ[settings.BACKEND_VARIABLE] = kernel
    # With prefix caching, every run but the first would skip its prompts.
    options = {"max_model_len": 512, "kv_cache_memory_bytes": 2**30, "enable_prefix_caching": False}
    return load_vllm().LLM(MODEL, dtype="float32", **options)


def _transformers(prompts: list[torch.Tensor], answer_lens: list[int]) -> TimedCall:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids, longest = pad_sequence(prompts, batch_first=True, padding_side="left"), max(answer_lens)

    def call() -> torch.Tensor:
        options = {"max_new_tokens": longest, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        answers = model.generate(ids, attention_mask=(ids != 0).long(), **options)[:, -longest:]
        return torch.cat([answer[:length] for answer, length in zip(answers, answer_lens, strict=True)])

    return call


def _contest(prompt_lens: list[int], answer_lens: list[int], kernel: Kernel, device: torch.device) -> Contest:
    if device.type != "cpu":
        raise RuntimeError("it runs on the CPU alone")
    llm, random = _engine(kernel.name), torch.Generator().manual_seed(0)
    prompts = [torch.randint(100, 40_000, (length,), generator=random) for length in prompt_lens]
    requests = [{"prompt_token_ids": prompt.tolist()} for prompt in prompts]
    greedy = [load_vllm().SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in answer_lens]

    def ours() -> torch.Tensor:
        outputs = llm.generate(requests, greedy, use_tqdm=False)
        return torch.tensor([token for output in outputs for token in output.outputs[0].token_ids])

    return Contest(ours, [Peer("transformers", partial(_transformers, prompts, answer_lens))])


WORKLOADS = (
    Workload("generate-equal", partial(_contest, [32] * 16, [64] * 16), "none"),
    Workload("generate-mixed", partial(_contest, spread(32, 8, 128), spread(32, 8, 64)[::-1]), "none"),
)
