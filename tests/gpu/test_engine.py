"""The real engine on a CUDA GPU, on the `triton` kernel, against transformers. Run by `make test-gpu`.

Asked for without a GPU, it fails rather than skips.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

pytest.importorskip("vllm")

from tests.gpu.scenarios import OTHERS, SCENARIOS, VERIFICATIONS

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[2]
SECONDS = int(os.environ.get("SCENARIO_SECONDS", 900))
BYTES_PER_ENGINE = 4 * 2**30
# Rounding moves single log-probabilities far, so these are held by their mean.
LOSSY = {"bfloat16": 0.05, "fp8": 0.005}
# vLLM's modes as the engine ends up with them, and the kinds of graph that must have been replayed.
GRAPHS = dict.fromkeys(SCENARIOS, ("NONE FULL_DECODE_ONLY", {"uniform"})) | {
    "compiled": ("VLLM_COMPILE FULL_AND_PIECEWISE", {"uniform", "piecewise"}),
    "compiled_encoder": ("VLLM_COMPILE PIECEWISE", {"piecewise"}),
    "mended_positions": ("VLLM_COMPILE FULL_AND_PIECEWISE", {"uniform", "piecewise"}),
    "mended_rows": ("VLLM_COMPILE FULL_AND_PIECEWISE", {"uniform", "piecewise"}),
    "dynamic_encoder": ("VLLM_COMPILE PIECEWISE", {"piecewise"}),
    "full_graphs": ("NONE FULL", {"mixed"}),
    "draft_model": ("NONE FULL_DECODE_ONLY", {"uniform", "drafter"}),
    "eager_encoder": ("NONE NONE", set()),
}


def every(*names):
    return pytest.mark.parametrize("outcome", names or SCENARIOS, indirect=True)


def run(name, folder):
    with (log := folder / "log").open("w") as output:
        command = ["timeout", str(SECONDS), sys.executable, "-m", "tests.gpu.scenarios", name, folder]
        environment = os.environ | {"VLLM_CACHE_ROOT": str(folder / "cache")}
        code = subprocess.call(command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT)
    if code:
        pytest.fail(f"{name} ended with code {code}. {log} ends:\n{log.read_text()[-3000:]}", pytrace=False)
    return json.loads((folder / "outcome.json").read_text())


@pytest.fixture(scope="session")
def runs(request, tmp_path_factory):
    """Starts the scenarios that the chosen tests need, as many at once as cores and memory allow."""
    assert torch.cuda.is_available(), "These tests need a CUDA GPU."
    wanted = {
        item.callspec.params.get("outcome") for item in request.session.items if hasattr(item, "callspec")
    }
    at_once = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // BYTES_PER_ENGINE)
    with ThreadPoolExecutor(max(at_once, 1)) as pool:
        yield {
            name: pool.submit(run, name, tmp_path_factory.mktemp(name, numbered=False))
            for name in (*SCENARIOS, *OTHERS, *VERIFICATIONS)
            if name in wanted
        }
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def outcome(request, runs):
    return runs[request.param].result() | {"name": request.param}


@every()
def test_answers_are_those_of_transformers_and_not_of_a_wrong_model(outcome):
    measure, allowed = ("mean", LOSSY[outcome["name"]]) if outcome["name"] in LOSSY else ("max", 1e-3)
    assert outcome["serving"]["kernels"] == ["triton"]
    assert outcome["error"][measure] < allowed
    assert {"mask", "positions"} & outcome["controls"].keys()
    for control in outcome["controls"].values():
        assert control[measure] > 4 * allowed


@every()
def test_the_graph_mode_is_kept_and_its_graphs_replay(outcome):
    mode, kinds = GRAPHS[outcome["name"]]
    assert outcome["serving"]["mode"] == mode
    assert kinds <= outcome["serving"]["replays"].keys()


@every()
def test_nothing_compiles_after_start_up(outcome):
    assert outcome["start"]["compiled_by_self_check"], "the count itself is broken"
    assert outcome["serving"]["compiled"] == []


@every()
def test_the_self_check_ran_every_program_that_start_up_needed(outcome):
    assert outcome["start"]["compiled"] == []


@every("ngram", "gemma3_images_ngram")
def test_some_drafts_were_rejected(outcome):
    assert 0 < outcome["spec_decode_num_accepted_tokens"] < outcome["spec_decode_num_draft_tokens"]


@every("draft_model")
def test_the_drafter_attends_as_its_target_does(outcome):
    assert outcome["spec_decode_num_accepted_tokens"] > 0.98 * outcome["spec_decode_num_draft_tokens"]


@every("preemption")
def test_requests_were_preempted(outcome):
    assert outcome["num_preemptions"] > 0


@every("compiled", "deepseek_v3", "deepseek_v32", "gemma3_images_ngram", "gemma4_images")
def test_prefixes_were_reused(outcome):
    assert outcome["cached_tokens"] > 0


@every("served")
def test_the_server_reports_its_kernel(outcome):
    assert outcome["layers"] == {"triton": 2}


@every(*VERIFICATIONS)
def test_verify_probes_each_layer_on_its_backend_and_passes(outcome):
    kernel = {"verify_triton": "triton", "verify_stock": "stock:TRITON_ATTN"}[outcome["name"]]
    assert outcome["code"] == 0, outcome
    assert [(layer["kernel"], layer["probe"]) for layer in outcome["layers"]] == [(kernel, "passed")] * 2


@every("xpus_choice")
def test_the_faster_latent_kernel_is_chosen_and_either_is_right(outcome):
    theirs, ours = outcome["ours slowed"], outcome["theirs slowed"]
    assert (theirs["kernel"], ours["kernel"]) == (None, "triton")
    assert "ms against vLLM's" in ours["reason"]
    for each in (theirs, ours):
        assert each["probed"] == ["passed"] * 3
        assert each["error"]["mean"] < 0.05
