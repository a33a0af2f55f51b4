"""How far the engine's answers are from those of a transformers model."""

from typing import NamedTuple

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]  # of each step's likeliest tokens

    @classmethod
    def of(cls, output):
        (answer,) = output.outputs
        steps = [{token: entry.logprob for token, entry in step.items()} for step in answer.logprobs]
        return cls(list(output.prompt_token_ids), list(answer.token_ids), steps)


def summary(gaps):
    joined = torch.cat([torch.as_tensor(each).flatten() for each in gaps]).abs()
    return {"max": joined.max().item(), "mean": joined.mean().item()}


@torch.no_grad()
def greedy_gaps(answer, model, **inputs):
    """In log-probability: of each listed token, and of the chosen token from the model's best."""
    ids = torch.tensor([answer.prompt + answer.tokens], device=DEVICE)
    inputs = {name: tensor.to(DEVICE) for name, tensor in inputs.items()}
    logits = model.to(DEVICE)(input_ids=ids, **inputs).logits[0, len(answer.prompt) - 1 : -1]
    expected = logits.log_softmax(-1).tolist()
    regrets = [max(row) - row[token] for row, token in zip(expected, answer.tokens, strict=True)]
    return regrets + _listed_gaps(answer, expected)


@torch.no_grad()
def canvas_gaps(answer, model, canvas, window):
    """For one denoising step. By vLLM's rule, a canvas token sees the keys less than `window` away."""
    cached = min(len(answer.prompt), model.config.text_config.sliding_window - 1)
    keys = torch.arange(-cached, len(canvas), device=DEVICE)
    near = (keys[-len(canvas) :, None] - keys).abs() < window
    masks = {"full_attention": None, "sliding_attention": near.float().log()[None, None]}
    prompt, canvas = (torch.tensor([ids], device=DEVICE) for ids in (answer.prompt, canvas))
    logits = model.to(DEVICE)(input_ids=prompt, decoder_input_ids=canvas, decoder_attention_mask=masks).logits
    return _listed_gaps(answer, logits[0].log_softmax(-1).tolist())


@torch.no_grad()
def embedding_gaps(output, model):
    ids = torch.tensor([output.prompt_token_ids], device=DEVICE)
    states = model.to(DEVICE)(ids).last_hidden_state[0].cpu()
    return torch.nn.functional.normalize(states, dim=-1) - output.outputs.data.cpu()


def _listed_gaps(answer, expected):
    steps = zip(answer.logprobs, expected, strict=True)
    return [logprob - row[token] for listed, row in steps for token, logprob in listed.items()]
