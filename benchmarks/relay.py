"""A TCP relay on loopback that makes each round trip longer: `python relay.py SECONDS HOST:PORT...`. Linux only.

It prints the port that stands for each server. A line on its standard input sets another delay, and it ends when that
closes. It shares the cores with what is measured, so it is one epoll loop on plain descriptors, and it puts the whole
delay on the way to the server, which takes one timer for each round trip and not two.
"""

import contextlib
import ctypes
import os
import resource
import select
import socket
import sys
import time
from collections import deque

_READ_BYTES = 1 << 16


class _Timer:
    """A descriptor that becomes readable at a given time. epoll's own timeout is rounded up to milliseconds."""

    _ABSOLUTE = 1

    def __init__(self) -> None:
        libc = ctypes.CDLL(None, use_errno=True)  # `os` has timerfd only from Python 3.13
        self.fd = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        self._settime = libc.timerfd_settime
        self._itimerspec = (ctypes.c_long * 4)()

    def set(self, monotonic_ns: int) -> None:
        self._itimerspec[2], self._itimerspec[3] = divmod(monotonic_ns, 1_000_000_000)
        self._settime(self.fd, self._ABSOLUTE, self._itimerspec, None)


class _End:
    """One socket of a relayed connection, and the bytes that it has had no room for."""

    __slots__ = ("closing", "is_client", "other", "socket", "unsent")
    other: "_End"

    def __init__(self, connected: socket.socket, *, is_client: bool) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self.is_client = is_client
        self.unsent = bytearray()
        self.closing = False


class Relay:
    """Owns the listening sockets, the connections, and the requests that are being held back."""

    def __init__(self, delay: float) -> None:
        self._delay_ns = round(delay * 1e9)
        self._epoll = select.epoll()
        self._timer = _Timer()
        self._epoll.register(self._timer.fd, select.EPOLLIN | select.EPOLLET)  # so that it need not be read
        self._listeners: dict[int, tuple[socket.socket, tuple[str, int]]] = {}
        self._ends: dict[int, _End] = {}
        self._held: deque[tuple[int, _End, bytes]] = deque()  # sent in this order, even if the delay has changed

    def listen_for(self, server: tuple[str, int]) -> int:
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._listeners[listener.fileno()] = listener, server
        self._epoll.register(listener, select.EPOLLIN)
        return listener.getsockname()[1]

    def serve(self, control_fd: int) -> None:
        self._epoll.register(control_fd, select.EPOLLIN)
        poll, ends, held, now = self._epoll.poll, self._ends, self._held, time.monotonic_ns
        timer_set_for = 0
        while True:
            for fd, events in poll(-1, 64):
                if end := ends.get(fd):
                    if events & select.EPOLLOUT:
                        self._send_unsent(end)
                    else:
                        self._receive(end)
                elif fd in self._listeners:
                    self._accept(*self._listeners[fd])
                elif fd == control_fd:
                    if not (delays := os.read(fd, _READ_BYTES).split()):
                        return
                    self._delay_ns = round(float(delays[-1]) * 1e9)
            while held and held[0][0] <= now():
                _, end, data = held.popleft()
                self._send(end, data)
            if held and held[0][0] != timer_set_for:
                timer_set_for = held[0][0]
                self._timer.set(timer_set_for)

    def _accept(self, listener: socket.socket, address: tuple[str, int]) -> None:
        accepted = listener.accept()[0]
        try:
            server = _End(socket.create_connection(address), is_client=False)
        except OSError:  # the client's own error will say that the server is down
            accepted.close()
            return
        client = _End(accepted, is_client=True)
        client.other, server.other = server, client
        for end in (client, server):
            self._ends[end.socket.fileno()] = end
            self._epoll.register(end.socket, select.EPOLLIN)

    def _receive(self, end: _End) -> None:
        try:
            data = end.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._close(end)
        if end.is_client:
            self._held.append((time.monotonic_ns() + self._delay_ns, end.other, data))
        else:
            self._send(end.other, data)

    def _send(self, end: _End, data: bytes) -> None:
        """No data means that the other end has closed."""
        if end.unsent:
            end.unsent += data
            end.closing = not data
        elif not data:
            self._close(end)
        else:
            try:
                sent = end.socket.send(data)
            except BlockingIOError:
                sent = 0
            except OSError:  # it has closed, or its next read will say so
                return
            if sent < len(data):
                end.unsent += data[sent:]
                self._epoll.modify(end.socket, select.EPOLLIN | select.EPOLLOUT)

    def _send_unsent(self, end: _End) -> None:
        try:
            del end.unsent[: end.socket.send(end.unsent)]
        except BlockingIOError:
            return
        except OSError:
            end.unsent.clear()
        if not end.unsent:
            self._epoll.modify(end.socket, select.EPOLLIN)
            if end.closing:
                self._close(end)

    def _close(self, end: _End) -> None:
        self._ends.pop(end.socket.fileno(), None)
        end.socket.close()  # which also takes it out of the epoll set


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with contextlib.suppress(PermissionError):
        os.nice(-15)  # a network does not wait for a free core
    relay = Relay(float(sys.argv[1]))
    servers = [address.rpartition(":") for address in sys.argv[2:]]
    print(*(relay.listen_for((host, int(port))) for host, _, port in servers), flush=True)
    relay.serve(sys.stdin.fileno())


if __name__ == "__main__":
    main()
