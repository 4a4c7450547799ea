"""A language model's API on loopback. Above its limits it answers 429, with no Retry-After header."""

import time
from typing import NamedTuple

from ..loopback import LoopbackServer, Reply, Request

CENTS_PER_TOKEN = 0.001


class Call(NamedTuple):
    time: float
    tokens: int
    status: int


class MockModel(LoopbackServer):
    def __init__(self, requests_a_second: int, tokens_a_minute: int) -> None:
        self.calls: list[Call] = []
        self.refusals_left = 0  # as if another client had used up the limits
        self._requests_a_second = requests_a_second
        self._tokens_a_minute = tokens_a_minute

    async def respond(self, request: Request) -> Reply:
        now, tokens = time.monotonic(), len(request.data["prompt"]) // 4 + request.data["max_tokens"]
        served = [call for call in self.calls if call.status == 200]
        is_over = (
            sum(call.time > now - 1 for call in served) >= self._requests_a_second
            or sum(call.tokens for call in served if call.time > now - 60) + tokens > self._tokens_a_minute
        )
        status = 429 if is_over or self.refusals_left else 200
        self.refusals_left = max(self.refusals_left - 1, 0)
        self.calls.append(Call(now, tokens, status))
        answer = {"text": request.data["prompt"][:20], "cents": tokens * CENTS_PER_TOKEN}
        return Reply(status, answer if status == 200 else None)
