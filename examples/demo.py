"""Generates and embeds in vLLM through the plugin, and says which backend ran."""

import os

os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that this process can look at the model's layers

import torch
from vllm import LLM, SamplingParams

OPTIONS = {"dtype": "float32", "max_model_len": 256, "use_tqdm_on_load": False}


def backends(llm: LLM) -> str:
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return ", ".join(sorted({layer.get_attn_backend().get_name() for layer in layers}))


def generate() -> None:
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", kv_cache_memory_bytes=2**28, **OPTIONS)
    question = "What is the capital of France?"
    greedy = SamplingParams(temperature=0, max_tokens=24)
    (output,) = llm.chat([{"role": "user", "content": question}], greedy, use_tqdm=False)
    print(f"\nSmolLM2-135M-Instruct, on {backends(llm)}\n  Q: {question}\n  A: {output.outputs[0].text}")
    llm.llm_engine.engine_core.shutdown()


def embed() -> None:
    llm = LLM("sentence-transformers/all-MiniLM-L6-v2", runner="pooling", **OPTIONS)
    texts = ["A cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose again."]
    vectors = torch.tensor([output.outputs.embedding for output in llm.embed(texts, use_tqdm=False)])
    print(f"\nall-MiniLM-L6-v2, on {backends(llm)}\n  Similarity to {texts[0]!r}:")
    for text, similarity in zip(texts[1:], vectors[1:] @ vectors[0], strict=True):
        print(f"  {similarity:5.2f}  {text}")
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    generate()
    embed()
