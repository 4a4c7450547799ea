"""A payment API on loopback. It answers 429 above its limit, declines some cards, and honours idempotency keys."""

import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ..loopback import LoopbackServer, Reply, Request


class Call(NamedTuple):
    time: float
    card: str
    key: str
    status: int


class MockPaymentApi(LoopbackServer):
    def __init__(self, per_second: int, declined_cards: Iterable[str] = ()) -> None:
        self.declined_cards = set(declined_cards)
        self.unanswered_cards: set[str] = set()  # they are charged, but a gateway times out
        self.calls: list[Call] = []
        self.charges: dict[str, dict] = {}  # by idempotency key
        self._admitted = deque([float("-inf")] * per_second, maxlen=per_second)

    async def respond(self, request: Request) -> Reply:
        now, key = time.monotonic(), request.headers["idempotency-key"]
        reply = self._charge(now, key, request.data)
        self.calls.append(Call(now, request.data["card"], key, reply.status))
        return reply

    def _charge(self, now: float, key: str, order: dict) -> Reply:
        if now - self._admitted[0] < 1:
            return Reply(429, {"code": "rate_limited"}, (("Retry-After", "1"),))
        self._admitted.append(now)
        if key not in self.charges and order["card"] in self.declined_cards:
            return Reply(402, {"code": "insufficient_funds"})
        charge = self.charges.setdefault(key, {"id": f"ch_{len(self.charges) + 1}", **order})
        return Reply(504) if order["card"] in self.unanswered_cards else Reply(200, charge)
