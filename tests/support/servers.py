"""Servers that a test may stop, empty or silence, because they are its own. All listen on loopback only."""

import contextlib
import glob
import os
import selectors
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import amqp
import psycopg
import pymysql
import pytest
import redis
from django.core.management import call_command
from django.db import connection

from testproject.environment import database_settings

from .ledger import wait_until

LOOPBACK = "127.0.0.1"


class NotInstalled(Exception):
    pass


def free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def _program(name):
    # Debian keeps the servers' programs off an ordinary user's PATH.
    elsewhere = glob.glob(f"/usr/lib/postgresql/*/bin/{name}") + glob.glob(f"/usr/sbin/{name}")
    # Its rabbitmq-server on the PATH is a wrapper that changes the user.
    found = (
        next(iter(glob.glob(f"/usr/lib/rabbitmq/bin/{name}")), None)
        or shutil.which(name)
        or max(elsewhere, default=None)
    )
    if not found:
        raise NotInstalled(f"a private server needs {name}, which is not installed")
    return found


class _Server:
    """Runs from `with` to its end, with its files in a temporary directory."""

    user = None
    environment = None
    crash_signal = signal.SIGKILL

    def __init__(self):
        self.port = free_port()
        self._process = None

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="queuety-server-")))
            self._cleanup = stack
            self._prepare()
            stack.callback(self.stop)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _prepare(self):
        pass

    def _answers(self):
        with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, self.port)):
            return True

    def start(self):
        log_path = self.directory / "log"
        with log_path.open("ab") as log:
            self._process = subprocess.Popen(
                self._command(),
                cwd=self.directory,
                env=self.environment,
                stdout=log,
                stderr=log,
                user=self.user,
                start_new_session=True,
            )
        wait_until(lambda: self._process.poll() is not None or self._answers(), 120, "a private server")
        assert self._process.poll() is None, log_path.read_text()

    def stop(self):
        """Without warning, and without saving anything."""
        if self._process:
            self._crash()
            self._process.wait()
            self._process = None

    def _crash(self):
        self._process.send_signal(self.crash_signal)


class Redis(_Server):
    @property
    def url(self):
        return f"redis://{LOOPBACK}:{self.port}/0"

    def _command(self):
        return [_program("redis-server"), "--bind", LOOPBACK, "--port", str(self.port), "--save", ""]

    def empty(self, queues=()):
        """It forgets everything, and not only these queues."""
        with redis.Redis.from_url(self.url) as client:
            client.flushall()


class _ErlangPortMapper(_Server):
    def _command(self):
        return [_program("epmd"), "-address", LOOPBACK, "-port", str(self.port)]


class RabbitMQ(_Server):
    """It has a port mapper of its own, or it would leave one running, or join the machine's."""

    @property
    def url(self):
        return f"amqp://guest:guest@{LOOPBACK}:{self.port}//"

    def _prepare(self):
        mapper = self._cleanup.enter_context(_ErlangPortMapper())
        files = (
            "MNESIA_BASE",
            "LOG_BASE",
            "ENABLED_PLUGINS_FILE",
            "CONFIG_FILE",
            "CONF_ENV_FILE",
            "ADVANCED_CONFIG_FILE",
        )
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.directory),
            "ERL_EPMD_PORT": str(mapper.port),
            "RABBITMQ_NODENAME": "private@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": LOOPBACK,
            "RABBITMQ_NODE_PORT": str(self.port),
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            **{f"RABBITMQ_{name}": str(self.directory / name.lower()) for name in files},
        }

    def _command(self):
        return [_program("rabbitmq-server")]

    def _crash(self):
        os.killpg(self._process.pid, signal.SIGKILL)  # the process is a script, and the server is its child

    def empty(self, queues):
        with amqp.Connection(f"{LOOPBACK}:{self.port}") as client:
            for queue in queues:
                client.channel().queue_purge(queue)


class PgBouncer(_Server):
    """In transaction mode before the test suite's PostgreSQL, with fewer server connections than it has clients."""

    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root

    def _prepare(self):
        database = connection.settings_dict
        login = {"host": database["HOST"], "port": database["PORT"], "password": database["PASSWORD"]}
        login["user"] = connection.cursor().connection.info.user
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = {' '.join(f'{name}={value}' for name, value in login.items() if value)}\n"
            f"[pgbouncer]\nlisten_addr = {LOOPBACK}\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n"
        )
        if self.user:
            shutil.chown(self.directory, self.user)

    def _command(self):
        return [_program("pgbouncer"), "pgbouncer.ini"]


class Postgres(_Server):
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    crash_signal = signal.SIGQUIT  # takes the backends too, and the next start is a crash recovery

    @property
    def url(self):
        return f"postgres://postgres@{LOOPBACK}:{self.port}/postgres"

    def _prepare(self):
        command = [_program("initdb"), "data", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        if self.user:
            shutil.chown(self.directory, self.user)
        subprocess.run([*command, "--locale=C"], cwd=self.directory, user=self.user, check=True, capture_output=True)

    def _command(self):
        # Without fsync a commit still survives the end of the process, and the machine is not going to crash.
        return [_program("postgres"), "-D", "data", "-h", LOOPBACK, "-p", str(self.port), "-k", "", "-F"]

    def _answers(self):
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True

    def execute(self, sql):
        with psycopg.connect(self.url, autocommit=True, options="-c default_transaction_read_only=off") as client:
            cursor = client.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def drop_connections(self):
        self.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )

    def set_read_only(self, is_on):
        """For new connections, which stay so: they are like those to a standby."""
        self.execute(f"ALTER DATABASE postgres SET default_transaction_read_only = {is_on}")


class PostgresReplica(Postgres):
    """It streams from a running primary."""

    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def _prepare(self):
        if self.user:
            shutil.chown(self.directory, self.user)
        command = [_program("pg_basebackup"), "-d", self._primary.url, "-D", "data", "-R", "-c", "fast", "--no-sync"]
        subprocess.run(command, cwd=self.directory, user=self.user, check=True, capture_output=True)


class MariaDB(_Server):
    """It offers TLS. `url` logs in as an ordinary user, whom `read_only` binds; `execute` runs as root."""

    user = "mysql" if os.geteuid() == 0 else None
    # Its configuration files would point it at the machine's own data.
    _OPTIONS = ("--no-defaults", "--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=2")

    @property
    def url(self):
        return f"mariadb://site@{LOOPBACK}:{self.port}/site"

    def _prepare(self):
        if self.user:
            shutil.chown(self.directory, self.user)
        (self.directory / "init.sql").write_text(
            "CREATE DATABASE IF NOT EXISTS site CHARACTER SET utf8mb4;\n"
            f"CREATE USER IF NOT EXISTS site@'{LOOPBACK}';\n"
            f"GRANT ALL ON site.* TO site@'{LOOPBACK}';\n"
        )
        install = [_program("mariadb-install-db"), *self._OPTIONS, f"--datadir={self.directory}/data", "--skip-test-db"]
        # A server that starts deletes the temporary tables in its tmpdir, whichever server they belong to.
        install.append(f"--tmpdir={self.directory}")
        certify = [_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
        for command in (
            [*install, "--auth-root-authentication-method=normal"],
            [*certify, "-keyout", "key.pem", "-out", "cert.pem"],
        ):
            subprocess.run(command, cwd=self.directory, user=self.user, check=True, capture_output=True)

    def _command(self):
        files = {
            "datadir": "data",
            "tmpdir": "",
            "socket": "socket",
            "init-file": "init.sql",
            "ssl-key": "key.pem",
            "ssl-cert": "cert.pem",
        }
        paths = [f"--{option}={self.directory / name}" for option, name in files.items()]
        return [_program("mariadbd"), *self._OPTIONS, *paths, f"--bind-address={LOOPBACK}", f"--port={self.port}"]

    def _answers(self):
        with contextlib.suppress(pymysql.OperationalError):
            return self.execute("SELECT 1")

    def execute(self, sql):
        with pymysql.connect(host=LOOPBACK, port=self.port, user="root") as client, client.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchall()

    def drop_connections(self):
        self.execute("KILL CONNECTION USER site")

    def set_read_only(self, is_on):
        self.execute(f"SET GLOBAL read_only = {is_on}")


@contextlib.contextmanager
def private(kind):
    """A running server of this kind; the test is skipped if its programs are not installed."""
    try:
        with kind() as server:
            yield server
    except NotInstalled as problem:
        pytest.skip(str(problem))


@contextlib.contextmanager
def private_database(kind, *apps):
    """A private server that is the default database of this process and its workers, with our tables and the apps'."""
    with private(kind) as server:
        connection.close()
        with mock.patch.dict(connection.settings_dict, database_settings(server.url)), contextlib.closing(connection):
            for app in ("django_queuety", *apps):
                call_command("migrate", app, verbosity=0)
            yield server


class Relay:
    """A way to one of the test suite's servers that can be cut, so that the server itself need not be stopped."""

    def __init__(self, url):
        parts = urlsplit(url)
        self._target = (parts.hostname, parts.port)
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        login, at, _ = parts.netloc.rpartition("@")
        self.url = parts._replace(netloc=f"{login}{at}{LOOPBACK}:{self.port}").geturl()
        self.turned_away = 0
        self._mode = "open"
        self._peers = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._switch("ended")
        self._thread.join()
        self._selector.close()
        self._listener.close()

    def stop(self):
        """Drop every connection, old or new."""
        self._switch("cut")

    def fall_silent(self):
        """Accept connections, and never answer."""
        self._switch("silent")

    def start(self):
        self._switch("open")

    def _switch(self, mode):
        with self._lock:
            self._mode = mode
            for end in list(self._peers):
                self._hang_up(end)

    def _serve(self):
        while self._mode != "ended":
            for key, _ in self._selector.select(0.05):
                with self._lock:
                    if key.fileobj is self._listener:
                        self._accept()
                    elif key.fileobj in self._peers:
                        self._forward(key.fileobj)

    def _accept(self):
        client, _ = self._listener.accept()
        server = socket.create_connection(self._target) if self._mode == "open" else None
        self.turned_away += server is None
        for end, peer in ((client, server), (server, client)):
            if end:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._peers[end] = peer
                self._selector.register(end, selectors.EVENT_READ)
        if self._mode not in ("open", "silent"):
            self._hang_up(client)

    def _forward(self, end):
        with contextlib.suppress(OSError):
            if data := end.recv(65536):
                if peer := self._peers[end]:
                    peer.sendall(data)
                return
        self._hang_up(end)

    def _hang_up(self, end):
        if end in self._peers:
            self._selector.unregister(end)
            end.close()
            self._hang_up(self._peers.pop(end))
