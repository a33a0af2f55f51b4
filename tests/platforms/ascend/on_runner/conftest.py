from importlib import metadata

from tests.support.platforms import PlatformModule

FOR_THE_V2_RUNNER = ("test_deepseek", "test_graphs", "test_replay", "test_steps", "test_v4_positions")


def pytest_pycollect_makemodule(module_path, parent):
    has_v1_runner = any(each.version.startswith("0.23.") for each in metadata.distributions(name="vllm"))
    obstacle = "vllm-ascend 0.23 has the V1 runner" * (
        has_v1_runner and module_path.stem in FOR_THE_V2_RUNNER
    )
    return PlatformModule.from_parent(parent, path=module_path, platform="ascend", obstacle=obstacle)
