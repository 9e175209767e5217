"""Fixtures for every test that needs a daemon."""

import contextlib

import pytest
from support.daemon import Daemon
from support.storage import Host


@pytest.fixture
def new_daemon():
    """Makes daemons as Daemon() does, not yet started. Each must end cleanly after the test."""
    with contextlib.ExitStack() as stack:

        def make(*flags, **options):
            made = Daemon(*flags, **options)
            stack.callback(made.close)
            stack.callback(lambda: print(made.log(), end=""))  # shown if the test fails
            return made

        yield make


@pytest.fixture
def start_daemon(new_daemon):
    return lambda *flags, **options: new_daemon(*flags, **options).start()


@pytest.fixture
def daemon(start_daemon):
    """A running daemon with two reactors and nothing configured."""
    return start_daemon()


@pytest.fixture
def host():
    """Makes loop devices and file systems. Name it before a daemon, so that it outlasts that."""
    with contextlib.closing(Host()) as made:
        yield made


@pytest.fixture(params=["aio", "uring"])
def engine(request):
    """A test that names it runs with each way of serving a file."""
    return request.param
