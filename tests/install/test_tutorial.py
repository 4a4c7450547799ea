"""A stranger's first hour: install into a clean environment outside the checkout, and follow the tutorial."""

import http.cookiejar
import os
import re
import shlex
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
import venv
import zipfile

import pytest

from testproject.environment import service_url, why_unavailable
from testproject.rig import Process, Rig

from ..support.docs import CHECKOUT, blocks
from ..support.ledger import wait_until

pytestmark = pytest.mark.timeout(1200)
TUTORIAL = CHECKOUT / "docs/tutorial.md"
COMMANDS = re.findall(r"^\$ (.*)", TUTORIAL.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, CHECKOUT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_all_of_the_product_and_nothing_else(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "queuety_celery", "django_queuety"]
    assert names == set(subprocess.check_output(listing, cwd=CHECKOUT, text=True).split())
    for part in ("/templates/", "/static/", "migrations/0001", "queuety_celery/py.typed", "django_queuety/py.typed"):
        assert any(part in name for name in names)


class Newcomer:
    def __init__(self, folder):
        venv.create(folder / "venv", with_pip=True)
        self.folder = folder / "site"
        self.folder.mkdir()
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith("DJANGO_")} | {
            "PATH": f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}",
            "DJANGO_SUPERUSER_PASSWORD": "secret",
        }

    def _typed(self, start, extra, source=""):
        (command,) = (command for command in COMMANDS if start in command)
        return f"cd {shlex.quote(str(self.folder))} && exec {command.replace('PATH', shlex.quote(source))} {extra}"

    def types(self, start, extra="", *, source="", succeeds=True):
        """Run the tutorial's one command that contains `start`."""
        line = self._typed(start, extra, source)
        done = subprocess.run(line, shell=True, env=self.environment, capture_output=True, text=True)
        assert (done.returncode == 0) is succeeds, done.stdout + done.stderr
        return done.stdout + done.stderr

    def leaves_running(self, start, extra=""):
        return Process(["sh", "-c", self._typed(start, extra)], self.environment, self.folder.parent / f"{start}.log")

    def writes_the_files(self):
        for block in blocks(TUTORIAL):
            with (self.folder / block.path).open(block.how[0]) as file:
                file.write(block.code)


class Browser:
    def __init__(self, port):
        self._site = f"http://127.0.0.1:{port}"
        cookies = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), cookies)
        self.page = ""

    def go(self, path, form=None):
        if form is not None:
            token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', self.page)[1]
            form = urllib.parse.urlencode({**form, "csrfmiddlewaretoken": token}).encode()
        with self._opener.open(self._site + path, form) as response:
            self.page = response.read().decode()
        return self.page


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tutorial_leads_to_a_failed_run_the_retry_button_and_a_completed_run(source, wheel, tmp_path):
    if problem := why_unavailable("redis"):
        pytest.skip(problem)
    newcomer, port = Newcomer(tmp_path), _free_port()
    newcomer.types("pip install", source=str(wheel) if source == "wheel" else f"git+{CHECKOUT.as_uri()}")
    newcomer.types("startproject")
    newcomer.types("startapp")
    newcomer.writes_the_files()
    with Rig(service_url("redis"), tmp_path) as rig:
        with (newcomer.folder / "mysite/settings.py").open("a") as settings:  # keeps its messages apart from others'
            settings.write(f"globals().update({rig.settings!r})\n")
        assert "manage.py migrate" in newcomer.types("queuety start", succeeds=False)
        assert "WARNINGS" not in newcomer.types("migrate")
        newcomer.types("createsuperuser", "--noinput --username admin --email admin@example.com")
        rig.processes += [newcomer.leaves_running("worker"), newcomer.leaves_running("runserver", str(port))]
        assert "the mail server does not answer" in newcomer.types("queuety start", succeeds=False)

        wait_until(lambda: _is_listening(port))
        browser, runs = Browser(port), "/admin/django_queuety/workflowrun/"
        browser.go(runs)
        assert "newsletter" in browser.go("/admin/login/", {"username": "admin", "password": "secret", "next": runs})
        page = browser.go(f"{runs}1/change/")
        assert "grace@offline.example" in page and "keeps 2 results" in page
        newcomer.types("touch")
        browser.go(re.search(r'action="([^"]*/retry/)"', page)[1], {})
        wait_until(lambda: "completed" in newcomer.types("queuety status"))
        assert browser.go(f"{runs}1/state/download/").replace(" ", "").count('"sent":3') == 1
        for asset in re.findall(r'"(/static/django_queuety/[^"]+)"', page):
            assert browser.go(asset)
