import pytest


@pytest.fixture(autouse=True)
def calls():
    """The native calls that this test has made."""
    from xpu_standin import CALLS

    CALLS.clear()
    return CALLS
