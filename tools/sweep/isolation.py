"""Each engine gets a forked process, which pays for no imports and can neither hang nor harm the rest."""

import gc
import multiprocessing
import os
import resource
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from vllm.plugins import load_general_plugins

from tools.sweep import trial
from tools.sweep.results import Result, Trial

CPU_SECONDS = 40
WALL_SECONDS = 400
# What every engine imports as it starts.
PRELOADED = [
    "compressed_tensors",
    "vllm.compilation.backends",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.entrypoints.anthropic.protocol",
    "vllm.entrypoints.common.cli_args",
    "vllm.entrypoints.llm",
    "vllm.entrypoints.pooling.factories",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "vllm.v1.engine.core",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.executor.uniproc_executor",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.llama",
    "vllm_attn_plugin.platforms.cpu.worker",
    "vllm_attn_plugin.models.tracing",
    "vllm_attn_plugin.engine.audit.positions.position_audit",
    "vllm_attn_plugin.engine.probe.layer_probe",
    "transformers.models.llama.modeling_llama",
]


def preload():
    for module in PRELOADED:
        import_module(module)
    load_general_plugins()
    get_checkpoint_conversion_mapping("llama")  # builds the table that each save needs
    gc.freeze()


def run_case(case, log):
    log.unlink(missing_ok=True)
    result, skipped = Result(case.name, _run_apart(case, [], log)), set()
    latest = result.served
    case = replace(case, is_alone=True)
    # A refusal can hide a mend, or another refusal.
    while case.variant != "bfloat16" and (names := {*latest.refusals, *latest.names("mended")} - skipped):
        skipped |= names
        latest = result.alone = _run_apart(case, sorted(skipped), log)
    return result


def _run_apart(case, skipped, log):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    folder = tempfile.TemporaryDirectory()
    child = context.Process(target=_child, args=(case, skipped, folder.name, log, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(WALL_SECONDS) else Trial(error="vLLM: it never finished")
    except EOFError:
        return Trial(error="vLLM: it crashed, or never finished")
    finally:
        child.kill()
        child.join()
        folder.cleanup()


def _child(case, skipped, folder, log, sender):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with ExitStack() as cleanup:  # the parent ends this process sooner than the engine would shut down
        sender.send(trial.run(case, skipped, folder, cleanup))
