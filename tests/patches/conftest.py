from tests.support.host import configure, plugin  # noqa: F401
