"""A server and a client, on a daemon that has only the device under test."""

import pytest
from harness import Daemon, wait_until
from harness.cm import Channel
from harness.rpc import Connection


@pytest.fixture
def host(device):
    return "127.0.0.1" if device == "soft0" else "192.0.2.1"


@pytest.fixture
def daemon(request):
    on_rxe = "device" in request.fixturenames and request.getfixturevalue("device") == "rxe0"
    with Daemon(soft="off" if on_rxe else "only") as running:
        yield running
        with Connection(running.socket) as last:
            wait_until(lambda: not last.get_status().objects, "every object to go")
            assert last.usage()["cm_ids"].used == 0
            wait_until(lambda: last.usage()["descriptors"].used == 1, "descriptors to be refunded")


@pytest.fixture
def server(daemon):
    with Connection(daemon.socket) as connection:
        yield Channel(connection)


@pytest.fixture
def client(daemon):
    with Connection(daemon.socket) as connection:
        yield Channel(connection)
