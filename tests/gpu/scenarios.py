"""Each scenario runs one engine beside transformers: `python -m tests.gpu.scenarios NAME FOLDER`.

It leaves its measurements in `FOLDER/outcome.json`. `error` is the gap from the right model, and each of
`controls` the gap from a wrong one. `start` and `serving` are what the worker did in those two phases.
"""

import json
import os
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.gpu import models
from tests.gpu.gaps import Answer, canvas_gaps, embedding_gaps, greedy_gaps, summary
from tests.support import latent_models, latent_on_triton, tiny_models
from tests.support.server import serve
from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.main import main as vllm_attn

ENVIRONMENT = {
    "VLLM_ATTN_PLUGIN_BACKEND": "triton",
    "VLLM_ATTN_PLUGIN_STRICT": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TRITON_F32_DEFAULT": "ieee",  # vLLM's experts would round float32 to tf32
}
OPTIONS = {
    "dtype": "float32",
    "max_model_len": models.LONGEST,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 256,
    # Many engines share the card.
    "kv_cache_memory_bytes": 2**28,
    "gpu_memory_utilization": 0.02,
    "worker_extension_cls": "tests.gpu.watch.Watch",
    # vLLM's torch forms of norms and RoPE, so that its compiled kernels are not needed.
    "ir_op_priority": {
        name: ["native"]
        for name in ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")
    },
}
COMPILED = {"custom_ops": ["none"]}
DECODE_GRAPHS = COMPILED | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
# Where steps have drafts, vLLM's warm-up spends most of a minute on samplers that these requests never use.
UNWARMED = {"kernel_config": {"enable_jit_warmup": False}}
LOOKUP = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 4}
NGRAM = UNWARMED | {"speculative_config": LOOKUP}
NO_EXPERTS = {"first_k_dense_replace": 3}  # vLLM routes with a compiled operator
# Around pages, tiles, the window of 24 and the token budget, then long enough to split.
LENGTHS = (1, 2, 15, 16, 17, 23, 24, 25, 64, 100, 255, 257, 700, 1500, 2100)
COUNTERS = ("spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens", "num_preemptions")


class Engine:
    def __init__(self, folder, compilation=DECODE_GRAPHS, **options):
        from vllm import LLM
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()  # saves a second import of vLLM
        options = OPTIONS | {"compilation_config": compilation, "disable_log_stats": False} | options
        self.llm = LLM(str(folder), **options)
        (self._start,) = self.llm.collective_rpc("take_counts")
        self._cached_tokens = 0

    def generate(self, prompts, sampling=None):
        """By default, requests end at different steps, so that the batch passes through padded sizes."""
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": each} if isinstance(each, list) else each for each in prompts]
        sampling = sampling or [
            {"temperature": 0, "max_tokens": 40 - 7 * n % 36} for n in range(len(prompts))
        ]
        sampling = [SamplingParams(ignore_eos=True, logprobs=4, **each) for each in sampling]
        outputs = self.llm.generate(prompts, sampling, use_tqdm=False)
        self._cached_tokens += sum(output.num_cached_tokens for output in outputs)
        return [Answer.of(output) for output in outputs]

    def converse(self):
        answers = self.generate([tokens(count) for count in LENGTHS])
        # These hit the prefix cache. In a windowed model they also repeat an answer, which n-grams guess.
        answers += self.generate([each.prompt + each.tokens[:20] + each.prompt[-60:] for each in answers])
        answers += self.generate([tokens(LENGTHS[-1])]) + self.generate([[20]] * 3)
        return answers + self.generate([tokens(4, seed) for seed in range(3)])  # shaped like drafts

    def outcome(self, results, gaps, right, **wrong):
        counters = {metric.name.removeprefix("vllm:"): metric for metric in self.llm.get_metrics()}
        return compared(results, gaps, right, **wrong) | {
            "start": self._start,
            "serving": self.llm.collective_rpc("take_counts")[0],
            "cached_tokens": self._cached_tokens,
            **{name: counters[name].value for name in COUNTERS if name in counters},
        }


def compared(results, gaps, right, **wrong):
    def measured(model):
        return summary(gaps(each, model) for each in results)

    return {"error": measured(right), "controls": {name: measured(model) for name, model in wrong.items()}}


def tokens(count, seed=0):
    return torch.randint(12, 200, (count,), generator=torch.Generator().manual_seed(count + seed)).tolist()


def decoder(build, folder, wrong_window=25, **options):
    model, engine = build(folder), Engine(folder, **options)
    wrong = models.changed(model, folder, sliding_window=wrong_window)
    return engine.outcome(engine.converse(), greedy_gaps, model, mask=wrong)


def compiled(folder):
    os.environ["VLLM_GPU_SYNC_CHECK"] = "error"  # a step that waits for the device fails
    return decoder(tiny_models.mistral, folder, compilation=COMPILED)


def draft_model(folder):
    """The model drafts for itself, so a drafter whose attention is right is never rejected."""
    drafting = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 3}
    build = partial(tiny_models.mistral, window=1400)
    return decoder(build, folder, 1300, speculative_config=drafting, **UNWARMED)


def fp8(folder):
    scales = (0.037, 0.21)  # a power of two would round as 1 does
    model, engine = tiny_models.mistral(folder), Engine(folder, kv_cache_dtype="fp8")
    engine.llm.collective_rpc("set_cache_scales", args=scales)
    return engine.outcome(
        engine.converse(),
        greedy_gaps,
        models.with_fp8_cache(model, *scales),
        mask=models.with_fp8_cache(models.changed(model, folder, sliding_window=25), *scales),
        scales=models.with_fp8_cache(model, 1.0, 1.0),
    )


def preemption(folder):
    """All the prompts fit in the cache, but not their answers."""
    model = tiny_models.mistral(folder, window=None)
    engine = Engine(folder, max_model_len=512, block_size=16, num_gpu_blocks_override=64)
    answers = engine.generate(
        [tokens(60 + n) for n in range(12)], [{"temperature": 0, "max_tokens": 90}] * 12
    )
    return engine.outcome(answers, greedy_gaps, model, mask=models.changed(model, folder, sliding_window=140))


def images(build, marker, limits, folder, **options):
    (model, processor), text = build(folder), tiny_models.text
    engine = Engine(folder, limit_mm_per_prompt=limits, mm_encoder_attn_backend="TORCH_SDPA", **options)
    requests = [
        {"prompt": prompt, "multi_modal_data": {"image": [*map(tiny_models.noise_image, seeds)]}}
        for prompt, seeds in (
            (f"w1 w2 w3 {marker} w4 w5 {marker} w6 w7", (1, 2)),
            (f"{marker} w9 w9 w1 w2 w3 w9", (4,)),  # n-grams guess wrong when the model repeats w9
            (f"{text(900)} {marker} {text(40)}", (5,)),
            (f"{text(246)} {marker} {text(6)}", (3,)),
            (f"{text(246)} {marker} {text(6, 50)}", (3,)),  # the cached blocks end inside its image
        )
    ]
    answers = engine.generate(requests[:-1]) + engine.generate(requests[-1:])

    def gaps(pair, with_spans):
        request, answer = pair
        made = processor(
            text=request["prompt"], images=request["multi_modal_data"]["image"], return_tensors="pt"
        )
        inputs = {name: made[name] for name in ("pixel_values", "image_position_ids") if name in made}
        is_image = torch.tensor([answer.prompt + answer.tokens]) == model.config.image_token_id
        inputs[next(name for name in made if name.endswith("token_type_ids"))] = is_image.long() * with_spans
        return greedy_gaps(answer, model, **inputs)

    return engine.outcome(list(zip(requests, answers, strict=True)), gaps, True, mask=False)


def encoder(folder, **options):
    from vllm.config import PoolerConfig

    model = tiny_models.modernbert(folder)
    pooling = {"runner": "pooling", "pooler_config": PoolerConfig(task="token_embed")}
    engine, outputs = Engine(folder, max_num_batched_tokens=models.LONGEST, **pooling, **options), []
    for batch in (LENGTHS, (5,), (1, 1, 1), (8, 8), (3, 13), (30, 2), (16, 16), (100, 7, 1)):
        requests = [{"prompt_token_ids": tokens(count, row)} for row, count in enumerate(batch)]
        outputs += engine.llm.encode(requests, pooling_task="token_embed", use_tqdm=False)
    wrong = models.changed(model, folder, local_attention=18)
    return engine.outcome(outputs, embedding_gaps, model, mask=wrong)


def mended_positions(folder):
    """vLLM drops Ministral 3's scaling of far queries, and has no rotation beyond the trained length."""
    os.environ |= {"VLLM_GPU_SYNC_CHECK": "error", "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    build = tiny_models.tiny("Ministral3ForCausalLM", rope_parameters=rope | {"llama_4_scaling_beta": 0.2})
    model, engine = build(folder), Engine(folder, compilation=COMPILED)
    wrong = models.changed(model, folder, rope_parameters=rope | {"llama_4_scaling_beta": 0.0})
    return engine.outcome(engine.converse(), greedy_gaps, model, positions=wrong)


def mended_rows(folder):
    """On transformers' code, Llama 4 would scale a query by its row in the step, not by its position."""
    os.environ["VLLM_GPU_SYNC_CHECK"] = "error"
    build = tiny_models.DENSE_LLAMA4(floor_scale=128)
    model, engine = build(folder), Engine(folder, compilation=COMPILED, model_impl="transformers")
    wrong = models.changed(model, folder, attn_scale=0.0)
    return engine.outcome(engine.converse(), greedy_gaps, model, positions=wrong)


def dynamic_encoder(folder):
    """Each sequence is rotated by its own length, in compiled graphs."""
    from vllm.config import PoolerConfig

    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
    fields = {"max_position_embeddings": 512, "pad_token_id": 0}
    kinds = ("full_attention", "sliding_attention")
    build = tiny_models.tiny(
        "ModernBertModel", tiny_models.SHAPE, **fields, rope_parameters={kind: dict(rope) for kind in kinds}
    )
    model = build(folder)
    pooling = {"runner": "pooling", "pooler_config": PoolerConfig(task="token_embed")}
    engine = Engine(folder, COMPILED, max_num_batched_tokens=models.LONGEST, **pooling)
    requests = [{"prompt_token_ids": tokens(count)} for count in LENGTHS]
    outputs = engine.llm.encode(requests, pooling_task="token_embed", use_tqdm=False)
    outputs += engine.llm.encode(requests[:3], pooling_task="token_embed", use_tqdm=False)
    wrong = models.changed(model, folder, max_position_embeddings=models.LONGEST)
    return engine.outcome(outputs, embedding_gaps, model, positions=wrong)


def diffusion_gemma(folder):
    """One denoising step of given canvases, in a batch where other requests prefill and write answers."""
    model, canvas = models.diffusion_gemma(folder), tokens(models.CANVAS)
    os.environ["VLLM_ATTN_PLUGIN_SKIP"] = "unchecked"  # its rule changes from step to step
    engine = Engine(folder, max_num_seqs=8, language_model_only=True, moe_backend="triton", **UNWARMED)
    step = {"diffusion_max_steps": 1, "diffusion_read_only": True, "diffusion_seed_canvas": canvas}
    counts = (5, 23, 32, 100, 300, 900)
    sampling = [{"max_tokens": 3 * models.CANVAS}] * 2
    sampling += [{"max_tokens": models.CANVAS, "extra_args": step}] * len(counts)
    answers = engine.generate([tokens(count) for count in (40, 200, *counts)], sampling)
    assert [len(each.tokens) for each in answers[:2]] == [3 * models.CANVAS] * 2
    window = model.config.text_config.sliding_window
    return engine.outcome(
        answers[2:], lambda answer, reach: canvas_gaps(answer, model, canvas, reach), window, mask=window + 1
    )


def as_flags(**options):
    options = OPTIONS | {"compilation_config": DECODE_GRAPHS} | options
    return [
        f"--{name}={each if isinstance(each, str) else json.dumps(each)}" for name, each in options.items()
    ]


def served(folder):
    model = tiny_models.mistral(folder)
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # for /collective_rpc
    prompts = [tokens(count) for count in LENGTHS]
    with serve(folder, *as_flags(), path=[Path.cwd()]) as server:
        (start,) = server.post("/collective_rpc", method="take_counts")["results"]
        greedy = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "logprobs": 4}
        reply = server.post("/v1/completions", prompt=prompts, return_tokens_as_token_ids=True, **greedy)
        (serving,) = server.post("/collective_rpc", method="take_counts")["results"]
        layers = server.series("vllm_attn_plugin_layers", "kernel")

    def number(token):
        return int(token.removeprefix("token_id:"))

    answers = [
        Answer(
            prompts[choice["index"]],
            [*map(number, choice["logprobs"]["tokens"])],
            [
                {number(token): each for token, each in row.items()}
                for row in choice["logprobs"]["top_logprobs"]
            ],
        )
        for choice in reply["choices"]
    ]
    wrong = models.changed(model, folder, sliding_window=25)
    seen = {"start": start, "serving": serving, "layers": layers}
    return compared(answers, greedy_gaps, model, mask=wrong) | seen


def latent(build, wrong, folder):
    latent_on_triton.portable_model(patch := pytest.MonkeyPatch())
    latent_on_triton.on_our_backend(patch)
    model, engine = (
        build(folder, **NO_EXPERTS),
        Engine(folder, max_model_len=512, max_num_batched_tokens=96, **UNWARMED),
    )
    answers = engine.generate([tokens(count) for count in LENGTHS if count < 300])
    answers += engine.generate([each.prompt + each.tokens[:20] for each in answers])
    return engine.outcome(answers, greedy_gaps, model, positions=build(None, **NO_EXPERTS, **wrong))


def xpus_choice(folder):
    """On XPU's backend for V3.2: the choice and the answers, with each kernel made the slower in turn."""
    from vllm_attn_plugin.engine.probe.layer_probe import probe_model
    from vllm_attn_plugin.engine.state import state_of
    from vllm_attn_plugin.platforms.xpu import latent_choice, latent_stock

    def slowed(function):
        return lambda *args, **options: torch.cuda._sleep(4 * 10**6) or function(*args, **options)

    def choose(owner, name):
        with mock.patch.object(owner, name, slowed(getattr(owner, name))):
            began = time.perf_counter()
            latent_choice.choose_kernels(config, torch.device("cuda", 0))
            seconds = time.perf_counter() - began
        selection = next(iter(state_of(config).layers.values())).selection
        answers = engine.generate([tokens(count) for count in (1, 17, 100, 255)])
        probed = [f"{each.verdict} {each.text}".strip() for each in engine.llm.collective_rpc(probe_model)[0]]
        return {
            "kernel": selection.kernel,
            "reason": selection.reason,
            "probed": probed,
            "seconds": seconds,
        } | (compared(answers, greedy_gaps, model))

    os.environ[settings.BACKEND_VARIABLE] = "auto"
    latent_on_triton.portable_model(patch := pytest.MonkeyPatch())
    latent_on_triton.on_xpus_backend(patch)
    model = latent_models.v32(
        folder, **NO_EXPERTS, num_attention_heads=16, num_key_value_heads=16, index_topk=128
    )
    options = {"dtype": "float16", "max_model_len": 512, "block_size": 64, "enforce_eager": True}
    engine = Engine(folder, COMPILED, **options, **UNWARMED)
    config, seam = engine.llm.llm_engine.vllm_config, latent_stock.LISTS
    return {
        "ours slowed": choose(latent_stock, "_attend"),
        "theirs slowed": choose(import_module(seam.module), seam.name),
    }


def verification(flags, folder):
    """The report of `vllm-attn verify --model`."""
    tiny_models.gemma2(folder)
    report = folder / "report.json"
    command = ["verify", f"--model={folder}", f"--report={report}", *flags]
    code = vllm_attn([*command, *as_flags(dtype="bfloat16", **UNWARMED)])
    return json.loads(report.read_text()) | {"code": code}


# The slowest come first.
SCENARIOS = {
    "diffusion_gemma": diffusion_gemma,
    "served": served,
    "compiled": compiled,
    "compiled_encoder": partial(encoder, compilation=COMPILED),
    "mended_positions": mended_positions,
    "mended_rows": mended_rows,
    "dynamic_encoder": dynamic_encoder,
    "gemma4_images": partial(images, tiny_models.gemma4, "<image_soft_token>", {"image": 2, "video": 0}),
    "gemma3_images_ngram": partial(images, tiny_models.gemma3, "<start_of_image>", {"image": 2}, **NGRAM),
    "full_graphs": partial(
        decoder, tiny_models.gemma2, compilation=DECODE_GRAPHS | {"cudagraph_mode": "FULL"}
    ),
    "draft_model": draft_model,
    "deepseek_v3": partial(latent, latent_models.v3, {"rope_interleave": False}),
    "deepseek_v32": partial(latent, latent_models.v32, {"index_topk": 25}),
    "ngram": partial(decoder, tiny_models.mistral, **NGRAM),
    "sinks": partial(decoder, models.gpt_oss, moe_backend="triton"),
    "bfloat16": partial(decoder, tiny_models.gemma2, wrong_window=6, dtype="bfloat16"),
    "fp8": fp8,
    "preemption": preemption,
    "eager_encoder": partial(encoder, compilation=COMPILED, enforce_eager=True),
}
OTHERS = {"xpus_choice": xpus_choice}
VERIFICATIONS = {
    "verify_triton": partial(verification, []),
    "verify_stock": partial(verification, ["--stock", "--attention-backend=TRITON_ATTN"]),
}


def main(name, folder):
    os.environ.update(ENVIRONMENT)
    torch.backends.cudnn.allow_tf32 = False
    models.lengthen()
    outcome = (SCENARIOS | OTHERS | VERIFICATIONS)[name](Path(folder, "model"))
    Path(folder, "outcome.json").write_text(json.dumps(outcome, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
