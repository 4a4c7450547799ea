"""Real Celery workers in processes of their own, for tests and benchmarks."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from uuid import uuid4

from celery import Celery, current_app
from django.conf import settings as django_settings
from django.db import connections
from django.test import override_settings
from kombu.exceptions import ChannelError

_CHECKOUT = Path(__file__).parent.parent


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, command: list[str], environment: dict[str, str], log_path: Path, cwd: Path = _CHECKOUT) -> None:
        self._log_path = log_path
        with log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                command, env=environment, cwd=cwd, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def pid(self) -> int:
        return self.popen.pid

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def signal_all(self, number: int) -> None:
        if self.popen.returncode is None:  # or the id may be another's by now
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def kill(self) -> None:
        """SIGKILL it and all its children."""
        self.signal_all(signal.SIGKILL)
        self.popen.wait()

    def shut_down(self, timeout: float = 60) -> None:
        """A warm shutdown. billiard may wait for 30 seconds if a task ends just as it begins."""
        self.popen.terminate()
        self.popen.wait(timeout)


def _make_current(app: Celery) -> None:
    app.set_current()
    app.set_default()


class Rig:
    """Points this process at queues of its own on `broker_url`, and starts workers on them and on its database.

    `settings` are Django settings for the workers; the CELERY_ ones and QUEUETY apply to this process too.
    """

    def __init__(self, broker_url: str, directory: Path, **settings) -> None:
        self.namespace = f"queuety-{uuid4().hex[:10]}"
        self.directory = directory
        self.checkout = _CHECKOUT  # whose code the processes run
        self.processes: list[Process] = []
        self._queues: set[str] = set()
        prefix = {"global_keyprefix": f"{self.namespace}:"}
        self.settings = {
            "CELERY_BROKER_URL": broker_url,
            "CELERY_BROKER_TRANSPORT_OPTIONS": prefix if broker_url.startswith("redis") else {},
            "CELERY_RESULT_BACKEND": None,
            "CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS": prefix,
            "CELERY_TASK_DEFAULT_QUEUE": self.queue(),
            "CELERY_CONTROL_EXCHANGE": self.namespace,
            **settings,
        }
        self.app = Celery("testproject", set_as_current=False, fixups=[])
        self.app.config_from_object(self.settings, namespace="CELERY")
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Rig":
        self._cleanup.callback(_make_current, current_app._get_current_object())
        _make_current(self.app)
        self._cleanup.enter_context(override_settings(QUEUETY=self.settings.get("QUEUETY", {})))
        return self

    def __exit__(self, *_) -> None:
        for process in self.processes:
            process.kill()
        with contextlib.suppress(Exception):  # a test may have stopped its broker
            self._delete_queues()
        self.app.close()
        self._cleanup.close()

    def queue(self, name: str = "default") -> str:
        self._queues.add(f"{self.namespace}-{name}")
        return f"{self.namespace}-{name}"

    def environment(self, **settings) -> dict[str, str]:
        """The environment in which a process of this site uses the rig's database and queues."""
        databases = {alias: dict(connections[alias].settings_dict) for alias in django_settings.DATABASES}
        extra = {"DATABASES": databases, **self.settings, **settings}
        return {**os.environ, "EXTRA_SETTINGS": json.dumps(extra), "C_FORCE_ROOT": "1"}

    def start(self, *arguments: str, **settings) -> Process:
        """Run `python -m *arguments`."""
        log_path = self.directory / f"{self.namespace}-{len(self.processes)}.log"
        command = [sys.executable, "-m", *arguments]
        self.processes.append(Process(command, self.environment(**settings), log_path, self.checkout))
        return self.processes[-1]

    def worker(
        self, *arguments: str, pool: str = "prefork", slots: int = 2, log: str = "INFO", wait: bool = True, **settings
    ) -> Process:
        name = f"worker{len(self.processes)}@{self.namespace}"
        worker = self.start(
            *("celery", "-A", "testproject", "worker", "-n", name, "-P", pool, "-c", str(slots), "-l", log),
            *("--without-mingle", "--without-gossip", *arguments),
            **settings,
        )
        deadline = time.monotonic() + 90
        while wait and not (" ready." in worker.log if log == "INFO" else self.app.control.ping([name], timeout=0.3)):
            if worker.popen.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The worker did not start:\n{worker.log}")
            time.sleep(0.05)
        return worker

    def queue_length(self, name: str = "default") -> int:
        """How many messages wait in the queue, not counting prefetched ones."""
        with self.app.connection_for_write() as connection:
            # On Redis declaring creates nothing, and a passive declare overlooks `global_keyprefix`.
            passive = connection.transport.driver_type != "redis"
            connection.ensure_connection(max_retries=0)
            try:
                return connection.default_channel.queue_declare(self.queue(name), passive=passive).message_count
            except ChannelError:  # nothing has been sent to it yet
                return 0

    def _delete_queues(self) -> None:
        with self.app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            channel = connection.default_channel
            if connection.transport.driver_type == "redis":
                import redis  # only installed where Redis is used

                with redis.Redis.from_url(self.settings["CELERY_BROKER_URL"]) as client:
                    for key in client.scan_iter(f"{self.namespace}:*", count=1000):
                        client.unlink(key)
            elif connection.transport.driver_type == "amqp":
                for name in self._queues:
                    channel.queue_delete(name)
                for name in (*self._queues, f"{self.namespace}.pidbox", f"reply.{self.namespace}.pidbox"):
                    channel.exchange_delete(name)
