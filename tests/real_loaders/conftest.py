import pytest

from support.rig.harness import require_rig


@pytest.fixture(autouse=True, scope="session")
def rig_is_built():
    require_rig(lambda message: pytest.fail(message, pytrace=False))
