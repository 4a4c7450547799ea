"""The benchmarks' relay must pass on every byte, in order, and then the close."""

import random
import socket
import sys

import pytest

pytest.importorskip("redis")
from benchmarks.distant import relayed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the relay needs epoll")


@pytest.mark.parametrize("towards_server", [True, False])
def test_more_than_the_sockets_hold_arrives_whole_after_the_sender_has_closed(towards_server):
    data = random.Random(0).randbytes(20_000_000)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        relayed(f"127.0.0.1:{listener.getsockname()[1]}") as ((port,), _),
        socket.create_connection(("127.0.0.1", port)) as client,
        listener.accept()[0] as server,
    ):
        sender, receiver = (client, server) if towards_server else (server, client)
        sender.sendall(data)
        sender.close()
        with receiver.makefile("rb") as received:
            assert received.read() == data
