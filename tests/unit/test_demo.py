import os
import subprocess
import sys


def test_the_demo_indexes_a_folder_and_its_retry_calls_only_the_failed_branch(tmp_path):
    (tmp_path / "page.md").write_text("one line\nand another\n")
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "testproject.settings"}
    demo = subprocess.run(
        [sys.executable, "-m", "testproject.demo", tmp_path], env=environment, capture_output=True, text=True
    )
    assert (demo.returncode, demo.stderr) == (0, "")
    assert "Indexed 1 files, 2 lines" in demo.stdout
    assert [line.split() for line in demo.stdout.splitlines()[-4:]] == [
        [name, "succeeded", "calls:", calls]
        for name, calls in {"oslo": "1", "lima": "1", "kobe": "1", "pune": "2"}.items()
    ]
