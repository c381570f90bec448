import pytest

from tests.rig import harness


@pytest.fixture(autouse=True, scope="session")
def rig_is_built():
    if not (harness.HOME / "vgpu" / "libvgpu.so").exists():
        pytest.fail(f"There is no rig in {harness.HOME}. Build it with: tests/rig/setup.sh .rig", pytrace=False)
