"""The adapters' store, between real processes that are frozen and killed."""

import multiprocessing
import os
import signal
import socket
from contextlib import ExitStack, contextmanager

import pytest

from mainstay.container.supervisor import resources
from mainstay.engine.protocol.adapter import digest_of
from mainstay.handler.protocol import adapter_registry, adapter_store
from mainstay.handler.protocol.adapter_registry import Register
from mainstay.handler.protocol.adapter_store import AdapterStore, StoreFull

MIB = 1 << 20
FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.fixture
def shared():
    with socket.socket(socket.AF_UNIX) as listener, ExitStack() as owner:
        files = resources.make_shared_files(1, listener, owner)
        adapter_store.set_limit(files, 8 * MIB)
        yield files


@pytest.fixture
def store(shared):
    return AdapterStore(shared)


@pytest.fixture
def weights(tmp_path):
    """A file of which two copies fit, and three do not."""
    (tmp_path / "weights").write_bytes(os.urandom(3 * MIB + 5))
    return tmp_path / "weights"


def add(store, name, path):
    with path.open("rb") as file, store.copy({"weights": file}) as copy:
        return store.register(Register(name, copy.id, copy.adapter, str(path)))


def contents(adapter):
    offset, size = adapter.files["weights"]
    with open(adapter.path, "rb") as file:  # noqa: PTH123
        return os.pread(file.fileno(), size, offset)


def used_bytes(shared):
    return shared.adapter_copies.stat().st_blocks * 512


@contextmanager
def frozen_inside(shared, enter):
    """Another process, which freezes inside the block that `enter` gives for its store, and is then killed."""

    def work():
        with enter(AdapterStore(shared)):
            os.kill(os.getpid(), signal.SIGSTOP)

    process = FORK.Process(target=work)
    process.start()
    try:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        yield
    finally:
        process.kill()
        process.join()


def test_a_copy_outlasts_its_source_and_is_seen_by_a_new_process(shared, store, weights):
    original = weights.read_bytes()
    assert add(store, "a", weights)
    weights.unlink()
    with AdapterStore(shared).use("a") as adapter:
        assert (contents(adapter), adapter.digest) == (original, digest_of({"weights": [original]}))
    with store.use("b") as adapter:
        assert adapter is None


def test_a_removed_adapter_is_freed_when_its_last_request_ends(shared, store, weights):
    add(store, "a", weights)
    with store.use("a") as adapter:
        with store.use("a"):
            store.unregister(store.find("a"))
        assert (store.find("a"), contents(adapter)) == (None, weights.read_bytes())
    assert used_bytes(shared) == 0


def test_another_process_keeps_what_it_uses_until_it_dies(shared, store, weights):
    add(store, "a", weights)
    registration = store.find("a")
    with frozen_inside(shared, lambda other: other.use("a")):
        store.unregister(registration)
        assert contents(registration.adapter) == weights.read_bytes()
    AdapterStore(shared)  # as its replacement makes one
    assert used_bytes(shared) == 0


def test_a_registration_that_freezes_stops_nobody_and_its_death_frees_its_room(shared, store, weights):
    with frozen_inside(shared, lambda other: other.copy({"weights": weights.open("rb")})):
        assert add(store, "a", weights)
        with pytest.raises(StoreFull, match=r"takes 3\.0 MiB, and the other adapters take 6\.0 of 8"):
            add(store, "b", weights)
    assert add(store, "b", weights)
    assert [registration.name for registration in store.registrations()] == ["a", "b"]


def test_what_a_killed_writer_left_of_a_line_is_passed_over(shared, store, weights):
    with shared.adapter_log.open("ab") as log:
        log.write(b'\n{"type":"Register","name":"caf\xc3')
    assert store.registrations() == []
    assert add(store, "a", weights)
    assert AdapterStore(shared).find("a")


def test_of_processes_that_race_for_each_name_one_wins_and_the_rest_leave_nothing(shared, store, tmp_path):
    names = [str(number) for number in range(30)]
    wins = FORK.SimpleQueue()

    def race(path):
        own = AdapterStore(shared)
        wins.put({name: path.read_bytes() for name in names if add(own, name, path)})

    paths = [tmp_path / letter for letter in "abc"]
    racers = [FORK.Process(target=race, args=[path]) for path in paths]
    for path, racer in zip(paths, racers, strict=True):
        path.write_text(path.name)
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0, 0, 0]
    won = [pair for _ in racers for pair in wins.get().items()]
    assert sorted(won) == sorted((each.name, contents(each.adapter)) for each in store.registrations())
    assert len(won) == len(names)
    for registration in store.registrations():
        store.unregister(registration)
    assert used_bytes(shared) == 0


def test_a_late_removal_or_update_leaves_a_newer_adapter_of_that_name(store, weights):
    add(store, "a", weights)
    old = store.find("a")
    store.unregister(old)
    add(store, "a", weights)
    store.unregister(old)
    store.update(old)
    assert store.find("a").copy_id != old.copy_id


def test_the_number_of_adapters_has_a_limit(store, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_registry, "MAX_ADAPTERS", 2)
    monkeypatch.setattr(adapter_store, "MAX_ADAPTERS", 2)
    (path := tmp_path / "small").write_text("w")
    assert all(add(store, name, path) for name in "ab")
    with pytest.raises(StoreFull, match="holds 2 adapters"):
        add(store, "c", path)


def test_a_file_that_is_rewritten_during_its_copy_is_refused(shared, store, weights):
    class Shrinking:
        def __init__(self, file):
            self.fileno = file.fileno
            self._read = file.read

        def read(self, size):
            os.truncate(weights, MIB)
            return self._read(size)

    with weights.open("rb") as file, pytest.raises(OSError, match="changed while"), ExitStack() as owner:
        owner.enter_context(store.copy({"weights": Shrinking(file)}))
    assert used_bytes(shared) == 0
