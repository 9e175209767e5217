import functools

import pytest
from support.qemu import SHARING_CORES


@pytest.fixture
def new_daemon(new_daemon):
    return functools.partial(new_daemon, *SHARING_CORES)
