from tests.support.network import certificates  # noqa: F401
from tests.support.service import compiled, endless, idle, receiver, service  # noqa: F401
