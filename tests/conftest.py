import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The tests fill the cores already, and idle threads spin.
for variable in [name for name in os.environ if name.startswith("NODEWISE_")]:
    del os.environ[variable]  # A developer's own settings must not lead the tests to their service.

import hypothesis  # noqa: E402
import pytest  # noqa: E402

from nodewise.service.api import children  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")

pytest_plugins = ["tests.support.devices"]


@pytest.fixture(autouse=True, scope="module")
def no_warm_child_is_left():
    yield
    children._stop_all()
