"""Starting the real engine, and holding its answers to those of transformers."""

import gc
from contextlib import contextmanager

import pytest
import torch

from vllm_attn_plugin import settings

# How far log-probabilities and embeddings may be from those of transformers in float32.
TOLERANCE = {"float32": 1e-3, "float16": 0.1}


def dtype_for(kernel):
    """The vendors' fused operators take no float32."""
    return "float32" if kernel in ("torch", "triton") else "float16"


@contextmanager
def engine(model, kernel="torch", *, strict=True, **options):
    """An in-process `LLM` on `kernel`. It is strict, so a fallback cannot pass for the kernel."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    defaults = {
        "dtype": dtype_for(kernel),
        "max_model_len": 512,
        "kv_cache_memory_bytes": 2**27,
        "max_num_seqs": 16,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(settings.BACKEND_VARIABLE, kernel)
        patch.setenv(settings.STRICT_VARIABLE, str(int(strict)))
        _inspect_models_in_process(patch)
        _collect_only_new_garbage(patch)
        # A process's first engine would configure logging again, and drop the handler of `caplog`.
        patch.setattr("vllm.logger.configure_logging", lambda _: None, raising=False)
        try:
            llm = LLM(str(model), **(defaults | options))
            try:
                yield llm
            finally:
                llm.llm_engine.engine_core.shutdown()
                del llm
        finally:  # an engine that is refused has already made its process groups
            cleanup_dist_env_and_memory()
            gc.collect()


def engine_config(model, **options):
    """The configuration that start-up would build, with no weights loaded."""
    from vllm import EngineArgs

    with pytest.MonkeyPatch.context() as patch:
        _inspect_models_in_process(patch)
        return EngineArgs(str(model), **({"max_model_len": 512} | options)).create_engine_config()


def _inspect_models_in_process(patch):
    """vLLM starts a process to import each new architecture, which takes longer than most tests."""
    patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())


def _collect_only_new_garbage(patch):
    """An engine collects a dozen times. Walking all of vLLM's modules would double a test's time."""
    gc.collect()
    gc.freeze()
    for name in ("freeze", "unfreeze"):
        patch.setattr(gc, name, lambda: None)


def generate(llm, prompts, max_tokens=8):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=4)
    return llm.generate(prompts, greedy, use_tqdm=False)


def token_prompts(*lengths, vocabulary=200):
    random = torch.Generator().manual_seed(0)
    return [
        {"prompt_token_ids": torch.randint(10, vocabulary, (n,), generator=random).tolist()} for n in lengths
    ]


@torch.no_grad()
def generation_error(output, reference, **extra_inputs):
    """How far a greedy answer is from `reference`, a transformers model fed the same tokens.

    That is the largest gap in log-probability: between the two models for each step's likeliest
    tokens, and between the reference's best token and the chosen one.
    """
    answer = output.outputs[0]
    ids = torch.tensor([[*output.prompt_token_ids, *answer.token_ids]])
    logits = reference(input_ids=ids, **extra_inputs).logits[0, -len(answer.token_ids) - 1 : -1]
    gaps = []
    for chosen, actual, expected in zip(
        answer.token_ids, answer.logprobs, logits.float().log_softmax(-1), strict=True
    ):
        gaps += [
            expected.max() - expected[chosen],
            *(entry.logprob - expected[token] for token, entry in actual.items()),
        ]
    return float(torch.stack(gaps).abs().max())


def prompt_error(output, reference, **inputs):
    """As `generation_error`, for PaliGemma, whose whole prompt is bidirectional."""
    answer = len(output.outputs[0].token_ids)
    types = torch.tensor([[0] * len(output.prompt_token_ids) + [1] * answer])
    return generation_error(output, reference, token_type_ids=types, **inputs)


def assert_generates_like(reference, outputs, kernel="torch"):
    errors = [generation_error(output, reference) for output in outputs]
    assert all(error < TOLERANCE[dtype_for(kernel)] for error in errors), errors
