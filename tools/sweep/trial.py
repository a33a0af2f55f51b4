"""One start of the real engine on one case, and its distance from transformers."""

import os
import re
import traceback
from pathlib import Path
from unittest import mock

import torch
import transformers

from tests.support.engines import engine
from tools.sweep import images
from tools.sweep.configs import MAX_TOKENS, tiny_config
from tools.sweep.results import Trial
from tools.sweep.text import REFERENCE_TASKS, TextModel
from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.verify import model_check
from vllm_attn_plugin.engine import lifecycle
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.models.checkpoint import Checkpoint
from vllm_attn_plugin.models.following import follow
from vllm_attn_plugin.models.reader import read_reference

# The first is an outcome of its own. The sweep is what tests a new release.
ALWAYS_SKIPPED = ("unchecked", "untested_release")
OPTIONS = {"kv_cache_memory_bytes": 2**24, "max_num_seqs": 4, "block_size": 16, "enforce_eager": True}


def run(case, skipped, folder, cleanup):
    """This changes the environment, so give it a process of its own. `cleanup` is an `ExitStack`."""
    os.environ[settings.SKIP_VARIABLE] = ",".join([*skipped, *ALWAYS_SKIPPED])
    cleanup.enter_context(torch.no_grad())
    audit = cleanup.enter_context(mock.patch.object(lifecycle, "decide", wraps=lifecycle.decide))
    trial, stage = Trial(), "transformers"
    try:
        subject = (images.ImageModel if case.variant == "images" else TextModel)(case, Path(folder))
        stage = "vLLM"
        llm = cleanup.enter_context(engine(folder, **OPTIONS | subject.options() | case.options))
        _note_audit(trial, llm.llm_engine.vllm_config)
        outputs = subject.ask(llm)
        if case.is_verified:
            _note_verification(trial, llm)
        if case.variant == "bfloat16":  # whose rounding the sweep's own tolerance does not allow for
            trial.gap = trial.single_key_gap = 0.0
            return trial
        stage = "transformers"
        follow(subject.reference, trial.names("disputed"))
        *gaps, trial.single_key_gap = map(subject.gap, outputs)
        print("Gaps by prompt:", gaps, flush=True)
        trial.gap = float(torch.tensor(gaps).max())  # unlike `max`, this keeps a NaN
    except Exception as error:
        traceback.print_exc()
        if audit.called:  # a model that cannot run here may still have been built, and mended
            _note_audit(trial, audit.call_args_list[0].args[0])
        trial.refusals = sorted(set(re.findall(rf"{settings.SKIP_VARIABLE}=(\w+) lifts", str(error))))
        trial.error = f"{stage}: {type(error).__name__}: {' '.join(str(error).split())}".replace(
            folder, "MODEL"
        )
    if case.variant == "default" and (trial.error or trial.unchecked):
        problem = state_of(audit.call_args_list[0].args[0]).reading_problem if audit.called else None
        tried = problem and problem.startswith("its reference cannot be read")
        trial.unread = problem if tried else _reading_problem(case, folder)
    return trial


def _note_audit(trial, config):
    state = state_of(config)
    trial.findings = [[found.name, found.outcome.value, found.text] for found in state.findings]
    trial.unchecked = state.unchecked_reason
    if any(layer.positions and layer.positions.frequencies for layer in state.layers.values()):
        trial.rotation = "compared"
    if "positions" in state.not_compared:
        trial.rotation = "not compared"


def _note_verification(trial, llm):
    found = model_check.compare(llm, tuple(trial.names("disputed")), [])
    print(*found.blocks, *found.answers, sep="\n", flush=True)
    wrong = [f"{each.name} {each.error} of {each.allowed}" for each in found.blocks if each.ok is False]
    wrong += [
        f"{each.quantity} {each.error:.2g} of {each.allowed:.2g}" for each in found.answers if not each.ok
    ]
    trial.alarm = next(iter([*wrong, *found.problems]), None)
    trial.unverified = next(iter(found.not_run), None if found.blocks else "no block was found")
    trial.verified = bool(found.blocks) and all(
        each.ok is not None and not each.gaps for each in found.blocks
    )


def _reading_problem(case, folder):
    """Whether the reference can be read does not depend on whether the CPU can run the model."""
    try:
        config = tiny_config(case.architecture)
    except Exception:
        config = getattr(transformers, case.architecture).config_class(architectures=[case.architecture])
    config.to_json_file(Path(folder, "config.json"))
    return read_reference(Checkpoint(folder, REFERENCE_TASKS[case.task]), MAX_TOKENS).problem
