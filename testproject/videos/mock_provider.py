"""A stand-in for a transcoding service. A video's name says when and how it calls back."""

import asyncio
from collections import Counter, defaultdict

from testproject import web
from testproject.loopback import LoopbackServer, Reply, Request


class MockProvider(LoopbackServer):
    """It answers `early` before it has accepted the job, `twice` twice, and `broken` with an error.

    It never answers `never`, and answers `late` only when `answer` is called. Any other is answered soon.
    """

    def __init__(self) -> None:
        self.submissions = Counter()
        self.counted = defaultdict(list)  # by video, what the webhook has said to each call
        self._jobs = {}  # by idempotency key
        self._calls = []

    async def respond(self, request: Request) -> Reply:
        video, key = request.data["video"], request.headers["idempotency-key"]
        self.submissions[video] += 1
        if key not in self._jobs:
            self._jobs[key] = request.data
            if video == "early":
                await asyncio.to_thread(self.answer, video)
            elif video not in ("late", "never"):
                self._calls += [asyncio.create_task(self._answer_soon(video)) for _ in range(1 + (video == "twice"))]
        return Reply(202)

    async def _answer_soon(self, video: str) -> None:
        await asyncio.sleep(0.1)
        await asyncio.to_thread(self.answer, video)

    def answer(self, video: str) -> None:
        hook = next(job["callback_url"] for job in list(self._jobs.values()) if job["video"] == video)
        report = {"error": "bad codec", "is_temporary": False} if video == "broken" else {"url": f"/{video}.webm"}
        self.counted[video].append(web.request("POST", hook, report).json()["counted"])
