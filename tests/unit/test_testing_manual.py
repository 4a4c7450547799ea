import importlib

import pytest

from ..support.docs import CHECKOUT, blocks


@pytest.mark.django_db
def test_the_tests_in_the_manual_pass(tmp_path, monkeypatch):
    code = "\n".join(block.code for block in blocks(CHECKOUT / "docs/how-to/testing.md"))
    (tmp_path / "manual_of_testing.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    tests = [test for name, test in vars(importlib.import_module("manual_of_testing")).items() if name[:5] == "test_"]
    assert len(tests) == code.count("def test_") > 0
    for test in tests:
        test()
