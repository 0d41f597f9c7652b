from tests.support.service import endless, receiver, service  # noqa: F401
