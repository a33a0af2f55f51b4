from tests.support.platforms import PlatformModule


def pytest_pycollect_makemodule(module_path, parent):
    return PlatformModule.from_parent(parent, path=module_path, platform="xpu")
