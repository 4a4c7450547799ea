import os
import re
import subprocess
import sys


def test_the_demo_indexes_a_folder_backfills_a_table_and_retries_only_what_failed(tmp_path):
    (tmp_path / "page.md").write_text("one line\nand another\n")
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "testproject.settings"}
    demo = subprocess.run(
        [sys.executable, "-m", "testproject.demo", tmp_path], env=environment, capture_output=True, text=True
    )
    assert (demo.returncode, demo.stderr) == (0, "")
    assert "Indexed 1 files, 2 lines" in demo.stdout
    mirrors, backfill = demo.stdout.split("\n5. ")
    assert re.findall(r"account (\d+) +failed  The account is full", backfill) == ["404", "7777", "9001"]
    assert re.findall(r"Accounts: (.*)", backfill) == [
        "9,997 with points=1, 3 with points=1000.",
        "10,000 with points=1.",
    ]
    assert "Contacts: 9,997." in demo.stdout
    assert [line.split() for line in mirrors.splitlines()[-4:]] == [
        [name, "succeeded", "calls:", calls]
        for name, calls in {"oslo": "1", "lima": "1", "kobe": "1", "pune": "2"}.items()
    ]
