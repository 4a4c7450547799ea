"""A client that works as Playwright's sync API does: its event loop runs in a greenlet of the caller's thread.

Between calls that greenlet is suspended inside the loop, so asyncio goes on seeing a running loop in the thread.
"""

import asyncio

from greenlet import getcurrent, greenlet


class SyncBrowser:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._dispatcher = greenlet(self._loop.run_forever)

    def visit(self, page):
        caller = getcurrent()
        task = self._loop.create_task(asyncio.sleep(0.001, f"page {page}"))
        task.add_done_callback(lambda _: caller.switch())
        while not task.done():
            self._dispatcher.switch()
        asyncio._set_running_loop(self._loop)
        return task.result()
