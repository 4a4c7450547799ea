"""A slow web site on loopback. Pages under /gone/ are not found, and those under /drop/ lose the connection."""

import asyncio
from collections import Counter

from ..loopback import LoopbackServer, Reply, Request


class MockSite(LoopbackServer):
    def __init__(self, seconds: float = 0.1, hold_until: int = 0) -> None:
        """It answers nothing until `hold_until` requests have been open at once."""
        self.hits: Counter[str] = Counter()
        self.most_at_once = 0
        self._seconds = seconds
        self._hold_until = hold_until
        self._open = 0

    async def respond(self, request: Request) -> Reply:
        self.hits[request.path] += 1
        self._open += 1
        self.most_at_once = max(self.most_at_once, self._open)
        await asyncio.sleep(self._seconds)
        while self.most_at_once < self._hold_until:
            await asyncio.sleep(self._seconds)
        self._open -= 1
        if request.path.startswith("/drop/"):
            raise ConnectionAbortedError
        return Reply(404 if request.path.startswith("/gone/") else 200)
