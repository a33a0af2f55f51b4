"""Options and fixtures for the whole suite.

`pytest` tests everything but the vendors' kernels. `pytest --kernel NAME` runs the tests that take
a kernel on that one, and those marked `only_on(NAME)`. A vendor's stand-in changes the whole
process, so it gets a run of its own. So does its platform: `pytest --platform NAME` fakes that
device under vLLM, and runs the tests marked `platform(NAME)`.
"""

import os
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from tests.support.memory_bounds import Bounds
from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.kernels import route

os.environ.update(
    VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
)
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        import triton  # noqa: F401 (it reads the variable once, and some tests unset it)

hypothesis_settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")

FAKED_DEVICES = {
    "ascend": "tests.platforms.ascend.on_runner.device",
    "xpu": "tests.platforms.xpu.fake_device",
}


def pytest_addoption(parser):
    parser.addoption("--kernel", choices=settings.KERNEL_NAMES, help="test this kernel alone")
    parser.addoption("--platform", choices=FAKED_DEVICES, help="run on this vendor's real platform")
    parser.addoption("--trust-release", action="store_true", help="take the installed vLLM for a tested one")


def pytest_configure(config):
    platform = config.getoption("--platform")
    config.option.kernel = platform or config.option.kernel
    standin = Path(__file__).parent / "standins" / (config.getoption("--kernel") or "none")
    if standin.is_dir():
        sys.path.insert(0, str(standin))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(standin), os.environ.get("PYTHONPATH")]))
    only_distributes = config.getoption("dist", "no") != "no" and not hasattr(config, "workerinput")
    if platform and not only_distributes:
        config.pluginmanager.import_plugin(FAKED_DEVICES[platform])


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--kernel")
    if "kernel" in metafunc.fixturenames:
        metafunc.parametrize("kernel", [chosen] if chosen else ["torch", "triton"])
    if "engine_kernel" in metafunc.fixturenames:  # whole models are too slow for Triton's interpreter
        metafunc.parametrize("engine_kernel", [chosen or "torch"])


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("--kernel")

    def wanted(item):
        if platform := config.getoption("--platform"):
            return any(platform in marker.args for marker in item.iter_markers("platform"))
        if marker := item.get_closest_marker("only_on"):
            return chosen in marker.args
        return not chosen or bool({"kernel", "engine_kernel"} & set(item.fixturenames))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for variable in settings.VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    route.warn_once.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def trusted_release(request):
    if request.config.getoption("--trust-release"):
        releases.NEWEST_TESTED["vllm"] = metadata.version("vllm")


@pytest.fixture(scope="session", autouse=True)
def memory_bounds():
    with pytest.MonkeyPatch.context() as patch:
        if "triton" in sys.modules and not torch.cuda.is_available():
            Bounds().install(patch)
        yield


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
