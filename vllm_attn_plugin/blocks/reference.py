"""The reference of a deployment: a model in transformers that gets its weights as they are needed.

This changes transformers' classes, so use it only in a process of its own.
"""

import gc
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from vllm_attn_plugin.blocks.weights import CheckpointFiles
from vllm_attn_plugin.models.checkpoint import Checkpoint
from vllm_attn_plugin.models.isolation import run_isolated
from vllm_attn_plugin.models.resolution import Reference, resolve_reference

Result = TypeVar("Result")
TIME_LIMIT = 86_400.0  # seconds. The user can end it sooner


@dataclass(frozen=True)
class Deployment:
    checkpoint: Checkpoint
    folder: Path  # of the weights
    dtype: torch.dtype
    disputes: tuple[str, ...] = ()
    has_spans: bool = False
    # Fields of the language model's configuration that the engine has set, and the audit follows.
    text_fields: dict[str, Any] = field(default_factory=dict)

    def reference(self) -> tuple[Reference, CheckpointFiles]:
        reference = resolve_reference(self.checkpoint)
        configs = (reference.config, reference.config.get_text_config())
        stated = [vars(each).pop("quantization_config", None) for each in configs]
        configs[1].update(self.text_fields)
        return reference, CheckpointFiles(self.folder, stated[0] or stated[1], self.dtype)


def run_apart(function: Callable[[], Result]) -> Result:
    """Call `function` in a forked process, with all of the host's threads. Raises `IsolatedError`."""
    return run_isolated(partial(_in_a_new_thread, function), TIME_LIMIT)


def _in_a_new_thread(function: Callable[[], Result]) -> Result:
    gc.freeze()  # the engine's tensors are here too, and freeing one would call its device
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    # The forking thread's pool of OpenMP threads did not survive. A new thread makes a pool of its own.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.no_grad()(function)).result()
