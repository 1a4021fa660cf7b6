"""The compile cache."""

import os
import subprocess
import sys

import pytest

from fp8dispatch_backends import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "a folder [with] *odd* $letters"
    monkeypatch.setenv(cache.VARIABLE, str(folder))
    return folder


def fetch(*key):
    """Whether the binary for a key had to be compiled."""
    compiled = []
    binary = cache.cached(key, lambda: compiled.append(True) or repr(key).encode())
    assert binary == repr(key).encode()
    return bool(compiled)


def test_compiles_each_key_once(folder):
    keys = [("source", "sm90"), ("source", "sm89"), ("sources", "m90"), ("../source\n", "sm90")]
    assert [fetch(*key) for key in keys + keys] == [True] * 4 + [False] * 4
    assert sorted(folder.iterdir()) == cache.entries()
    assert len(cache.entries()) == 4


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(damage):
    fetch("key")
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [fetch("key"), fetch("key")] == [True, False]


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert [fetch("key"), fetch("key")] == [True, True]


def test_a_read_only_folder_is_still_read(monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError  # a mode of 0o500 would not stop root

    fetch("old")
    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    assert [fetch("old"), fetch("new"), fetch("new")] == [False, True, True]


def test_a_failed_compile_leaves_nothing():
    with pytest.raises(ZeroDivisionError):
        cache.cached(["key"], lambda: 1 / 0)
    assert cache.entries() == []


def test_the_oldest_entries_go(monkeypatch):
    monkeypatch.setattr(cache, "ENTRIES_KEPT", 2)
    fetch("oldest")
    os.utime(cache.entries()[0], (0, 0))
    assert [fetch(key) for key in ("b", "c", "b", "c", "oldest")] == [True, True, False, False, True]


RACER = """
import sys
from fp8dispatch_backends.cache import cached

print(flush=True)
sys.stdin.read()
for key in map(str, range(30)):
    assert cached([key], lambda: key.encode() * 100_000) == key.encode() * 100_000
"""


def test_eight_cold_processes(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", RACER], **pipes) for _ in range(8)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()  # the starting signal
    assert [racer.wait() for racer in racers] == [0] * 8
    assert len(list(folder.iterdir())) == 30
    assert cache.cached(["7"], lambda: b"not cached") == b"7" * 100_000
