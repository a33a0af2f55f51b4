"""Holding the engine's embeddings to those of transformers."""

import torch

# Averaging over tokens shrinks rounding errors, and the effect of a wrong mask too.
TOLERANCE = {"float32": 1e-4, "float16": 0.01}


def mean_pooling():
    """Options for an engine whose embedding is the mean of the last hidden states."""
    from vllm.config import PoolerConfig

    return {"runner": "pooling", "pooler_config": PoolerConfig(seq_pooling_type="MEAN", use_activation=False)}


@torch.no_grad()
def embedding_errors(llm, prompts, reference, **extra_inputs):
    """For each prompt, the largest gap between the engine's embedding and that of `reference`."""
    errors = []
    for output in llm.embed(prompts, use_tqdm=False):
        states = reference(torch.tensor([output.prompt_token_ids]), **extra_inputs).last_hidden_state[0]
        errors.append(float((torch.tensor(output.outputs.embedding) - states.mean(0)).abs().max()))
    return errors
