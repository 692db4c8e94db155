import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    if os.path.exists("rlmenv.toml"):
        raise pytest.UsageError("The commands under test would read ./rlmenv.toml. Move it out of this folder.")


@pytest.fixture(scope="session", autouse=True)
def _no_users_configuration(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("configuration")))
        yield
