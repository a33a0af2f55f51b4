from tests.support.layers import configure, plugin  # noqa: F401
