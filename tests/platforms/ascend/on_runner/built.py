"""Ends start-up once the worker has its model, since the stand-in has no latent operators to run it on."""

import pytest
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tests.support.engines import engine
from tests.support.layers import building


class _BuiltError(Exception):
    """Carries a result out of start-up."""


def built_in_worker(folder, look, before=lambda: None, **options):
    """What `look(worker, model)` returns. `before` runs once the vendor has registered its layers."""
    from vllm.model_executor.model_loader.utils import initialize_model

    def load_model(wrapper):
        before()
        with building(wrapper.worker.vllm_config):
            wrapper.worker.model_runner.model = model = initialize_model(wrapper.worker.vllm_config)
        raise _BuiltError(look(wrapper.worker, model))

    options |= {"dtype": "bfloat16", "enforce_eager": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WorkerWrapperBase, "load_model", load_model, raising=False)
        with pytest.raises(_BuiltError) as caught, engine(folder, "auto", **options):
            pass
    return caught.value.args[0]
