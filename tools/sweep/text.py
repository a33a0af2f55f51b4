"""A case's random model, asked about text alone."""

import json

import torch
import transformers
from torch.nn.functional import normalize
from vllm import PoolingParams
from vllm.config import PoolerConfig

from tests.support.engines import generate, generation_error, token_prompts
from tests.support.tiny_models import tokenizer
from tools.sweep import publishing
from tools.sweep.configs import MAX_TOKENS, language_config, tiny_config
from tools.sweep.exceptions import DROPPED_WEIGHTS
from vllm_attn_plugin.models.checkpoint import Checkpoint
from vllm_attn_plugin.models.resolution import resolve_reference

MAX_PARAMETERS = 40_000_000
BUDGET = 48
REFERENCE_TASKS = {
    "generate": "generate",
    "token_embed": "embed",
    "classify": "classify",
    "token_classify": "classify",
}
# The first is longer than any window or chunk, and than a step's token budget. The last has a single key
# to attend to, so a gap there is not the mask's or the scale's.
PROMPTS = token_prompts(90, 23, 1)


class TextModel:
    """Saved in `folder` for the engine, and kept as the reference."""

    def __init__(self, case, folder):
        tiny = tiny_config(case.architecture, case.changes)
        path, file = publishing.text_path(tiny), folder / "config.json"
        self.overrides = publishing.nested(path, case.overrides) if case.overrides else {}
        # The reference finds the overrides in the file. The engine is given them apart.
        file.write_text(json.dumps(publishing.saved(tiny, case.form, case.typed | case.overrides)))
        model_class, config = resolve_reference(Checkpoint(str(folder), REFERENCE_TASKS[case.task]))
        if case.task == "token_embed" or case.architecture.endswith("ImageClassification"):
            # The same model, with the head whose weights the engine expects.
            model_class = getattr(transformers, case.architecture)
        config._attn_implementation = "eager"  # SDPA would drop a soft cap
        with torch.device("meta"):
            if (size := model_class(config).num_parameters()) > MAX_PARAMETERS:
                raise ValueError(f"the cut-down config still has {size // 10**6} million parameters")
        torch.manual_seed(0)
        self.task, self.reference = case.task, model_class(config).eval()
        randomise(self.reference)
        self.reference.save_pretrained(folder)
        file.write_text(json.dumps(publishing.saved(tiny, case.form, case.typed)))
        tokenizer().save_pretrained(folder)
        if case.variant.endswith("bidirectional") and config.model_type in ("gemma", "gemma2"):
            _run_as_flash_attention_would(config)
        if config.model_type == "modernbert-decoder":  # its eager form needs a mask, even for an encoder
            config._attn_implementation = "sdpa"

    def options(self):
        config, options = self.reference.config, {"max_model_len": MAX_TOKENS, "hf_overrides": self.overrides}
        if language_config(config) is not config:
            options["language_model_only"] = True
        if self.task == "generate":
            return options | {"max_num_batched_tokens": BUDGET, "skip_tokenizer_init": True}
        return options | {"runner": "pooling", "pooler_config": PoolerConfig(task=self.task)}

    def ask(self, llm):
        if self.task == "generate":
            return answers(llm, PROMPTS)
        return llm.encode(
            PROMPTS, PoolingParams(use_activation=False), pooling_task=self.task, use_tqdm=False
        )

    def gap(self, output):
        reference, marks = self.reference, prompt_marks(self.reference, output)
        if reference.config.model_type == "blip-2":  # whose own `forward` needs an image
            reference = reference.language_model
        if self.task == "generate":
            return generation_error(output, reference, use_cache=False, **marks)
        ids, actual = torch.tensor([output.prompt_token_ids]), output.outputs.data
        if self.task != "token_embed":
            return float((actual - reference(input_ids=ids).logits[0]).abs().max())
        if reference.config.model_type == "colpali":  # its own projection follows the last layer
            states = reference(input_ids=ids, **marks).embeddings[0]
        else:
            if reference.config.model_type == "llama4":
                reference = reference.language_model
            headless = getattr(reference, "model", reference.base_model)  # Llama 4's base model has its head
            states = headless(input_ids=ids, **marks).last_hidden_state[0]
        return float((normalize(actual) - normalize(states)).norm(dim=1).max())


def _run_as_flash_attention_would(config):
    """Eager attention overlooks these classes' flag. Under `is_causal`, a window is one key wider."""
    config.is_causal = False
    if getattr(config, "sliding_window", None):
        config.sliding_window -= 1


def answers(llm, prompts):
    """The last prompt gets one token, so that it never has a second key."""
    return generate(llm, prompts[:-1], max_tokens=3) + generate(llm, prompts[-1], max_tokens=1)


def randomise(model):
    """As initialised, attention is nearly uniform, and many gates, biases and projections are zero."""
    for name, parameter in model.named_parameters():
        if name.endswith(DROPPED_WEIGHTS.get(model.config.model_type, ())):
            parameter.zero_()
        elif name.endswith("A_log"):
            parameter.fill_(-4)  # or the state forgets within a token or two
        elif "sink" in name:
            parameter.normal_(std=2)
        elif parameter.dim() > 1:
            parameter.normal_(std=0.1)
        elif parameter.dtype == torch.float32:
            parameter += 0.1 * torch.randn_like(parameter)


def prompt_marks(reference, output):
    """A prefix-LM's reference has to be told where the prompt ends."""
    mark = {"hrm_text": 1, "paligemma": 0, "colpali": 0}.get(reference.config.model_type)
    if mark is None:
        return {}
    generated = output.outputs[0].token_ids if isinstance(output.outputs, list) else []
    types = [mark] * len(output.prompt_token_ids) + [1 - mark] * len(generated)
    return {"token_type_ids": torch.tensor([types])}
