import os
import re
import sys
from urllib.parse import urlencode, urljoin
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from testproject.rig import Process

from ..support.admin import words
from ..support.ledger import wait_until


def test_the_demo_serves_live_and_failed_runs_that_can_be_retried(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
    command = [sys.executable, "-m", "testproject.demo_admin", "--port", "0"]
    demo = Process(command, environment | {"TMPDIR": str(tmp_path)}, tmp_path / "demo.log")
    try:
        wait_until(lambda: "Ctrl-C" in demo.log or demo.popen.poll() is not None, 120, "the demo to start")
        printed = dict(re.findall(r"^(Open|Username|Password) +(\S+)$", demo.log, re.MULTILINE))
        assert printed.get("Open", "").startswith("http://127.0.0.1:"), demo.log
        browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())

        def get(address, data=None):
            with browser.open(urljoin(printed["Open"], address), data, timeout=60) as response:
                return response.read().decode()

        def post(address, page, **form):
            token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page)[1]
            return get(address, urlencode({"csrfmiddlewaretoken": token, **form}).encode())

        post("/admin/login/?next=/admin/", get(""), username=printed["Username"], password=printed["Password"])
        failed = wait_until(lambda: re.search(r"index_site #(\d+) failed", words(get(""))), 120, "a failed run")[1]
        assert re.search(r"resize_photos #\d+ running", words(get("")))
        page = get(f"{failed}/change/")
        assert ".q-bar" in get(re.search(r'href="([^"]*django_queuety/admin.css)"', page)[1])

        def retry_if_failed():
            """A branch that was failing at the moment of the first retry fails the run again."""
            if f"#{failed} failed" in (runs := words(get(""))):
                post(f"{failed}/retry/", page)
            return f"#{failed} completed" in runs

        wait_until(retry_if_failed, 120, "the retried run to complete")
        assert "Import contacts" in get(re.search(r"CSV file at (\S+)", demo.log)[1])

        demo.shut_down(timeout=90)
        assert demo.popen.returncode == 0, demo.log
        assert "Traceback" not in demo.log
        assert not list(tmp_path.rglob("*.sqlite3"))
    finally:
        demo.kill()
