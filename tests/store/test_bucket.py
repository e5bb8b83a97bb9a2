"""Buckets are tested only within the emulator's process. `in_bucket.py` holds those tests."""

import re

from tests.store import emulator


def test_runs_in_a_bucket():
    arguments = "pytest", "tests/store/in_bucket.py", "-p", "no:cacheprovider", "--capture=sys"
    ended = emulator.run(*arguments, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert re.search(r"^\d+ passed", ended.stdout, re.MULTILINE)
