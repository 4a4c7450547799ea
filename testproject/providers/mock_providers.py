"""Quote providers on loopback, at /<name>. Each keeps an enquiry waiting until it is told what to answer."""

import asyncio
import time

from ..loopback import LoopbackServer, Reply, Request


class MockProviders(LoopbackServer):
    def __init__(self) -> None:
        self.asked: set[str] = set()
        self.closed_at: dict[str, float] = {}
        self._answers: dict[str, Reply] = {}

    def urls(self, names: str) -> list[str]:
        return [f"{self.url}/{name}" for name in names]

    def answer(self, name: str, cents: int | None) -> None:
        """None is an outage."""
        self._answers[name] = Reply(503) if cents is None else Reply(200, {"cents": cents})

    async def respond(self, request: Request) -> Reply:
        name = request.path.split("/")[1]
        if request.method == "DELETE":
            self.closed_at[name] = time.monotonic()
            return Reply(200)
        self.asked.add(name)
        while name not in self._answers:
            await asyncio.sleep(0.005)
        return self._answers[name]
