"""Records the jobs of a pool in the pack that NVRTCPOOL_RECORD names.

A pack can only be written whole, which is too slow to do for each job, and a process may be killed at any time. So
under `run --record`, a pool appends each job to a *journal* before it answers, and `run` puts the journals into the
pack. Elsewhere the pool adds its jobs to the pack itself, before it answers unless that has become too slow.
"""

import io
import multiprocessing
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path

from nvrtcpool_worker.common import scanner, wire

from .._base.errors import ConfigError
from .._base.threads import GRACE_SECONDS, Helpers, log
from .._cache import Keys
from .._cache.libraries import short_digest
from .._pool.attachments import Ending
from .._pool.features import RECORD_VARIABLE
from .._resolve.resolver import ResolvedJob
from .._system import per_process
from .._system.shutdown import at_exit
from .._workers.account import Account
from .recorder import BaseRecorder, Note, Recorder

_QUICK_SECONDS = 0.05
_CANCEL_SECONDS = 10.0  # that a cancel waits for a write. A finalizer may cancel while its thread has the engine locked


def recorder_for(path: str, keys: Keys, run_folders: Iterable[str]) -> BaseRecorder | None:
    """The observer that records a pool's jobs at `path`. A pack that cannot be written costs one warning."""
    try:
        for folder in run_folders:
            if (journals := journal_folder(Path(folder), path)).is_dir():
                return _Journal(path, keys, journals / os.urandom(8).hex())
        return _AddingRecorder(path, keys)
    except ConfigError as error:
        _warn_once(str(error))
        return None


def journal_folder(run_folder: Path, pack: str) -> Path:
    """Where `run` collects the journals for this pack. A command may name other packs, which have no such folder."""
    return run_folder / f"record-{short_digest(os.path.realpath(pack))}"


def read_journals(folder: Path) -> Iterator[Note]:
    """Yields what the pools of a command have recorded. Only our own user can write to the folder."""
    for path in sorted(folder.iterdir()):
        with open(path, "rb") as file:
            reader = pickle.Unpickler(file)
            try:
                while file.peek(1):
                    yield reader.load()
            except Exception:
                yield "a pool's record is cut short, or is from another release of nvrtcpool"


class _Journal(BaseRecorder):
    """Appends each job to a file of its own. One pickler writes them all, so a shared header is written once."""

    def __init__(self, path: str, keys: Keys, journal: Path) -> None:
        super().__init__(path, keys)
        self._journal, self._buffer = journal, io.BytesIO()
        self._pickler = pickle.Pickler(self._buffer)

    def take_note(self, note: Note) -> None:
        self._pickler.dump(note)
        try:
            with open(self._journal, "ab") as file:
                file.write(self._buffer.getvalue())
        except OSError as error:
            _warn(f"cannot reach the `run` that writes {self.path}: {error.strerror}")
        self._buffer.truncate(self._buffer.seek(0))


class _AddingRecorder(Recorder):
    """Adds a pool's jobs to those that the pack has. No command reports for it, so it warns of what it cannot add."""

    def __init__(self, path: str, keys: Keys) -> None:
        super().__init__(path, keys, replaces=False)
        _recorders.get().add(self)
        at_exit(_close_all)
        self._write_seconds = 0.0

    def on_end(self, job: ResolvedJob, ending: Ending, account: Account) -> None:
        """Records a result. In a process that will be killed, it also makes the write that this job held back."""
        if isinstance(ending, wire.Result):
            _on_own_thread(partial(super().on_end, job, ending, account))
        is_behind = _will_be_killed() and len(self._contents.items) > self._written
        if is_behind and self._may_probe_our_folder(job) and self._is_clear(wait=False):
            _on_own_thread(partial(self._write_so_far, wait=False), _CANCEL_SECONDS if ending is None else None)

    def take_note(self, note: Note) -> None:
        super().take_note(note)
        if isinstance(note, str):
            _warn(note)

    def close(self) -> None:
        _on_own_thread(self._finish_or_warn)
        _for_logger.get().join(GRACE_SECONDS)

    def _finish_or_warn(self) -> None:
        try:
            self.finish()
        except ConfigError as error:
            self._on_failed_write(error)

    def _write_soon(self) -> None:
        """Writes now if that is quick and disturbs no job, and else in the background."""
        began, is_written = time.thread_time(), False
        is_exiting = not threading.main_thread().is_alive()  # so `_close_all` may have run already
        if self._write_seconds < _QUICK_SECONDS or is_exiting or _will_be_killed():
            is_written = self._write_so_far(wait=False)
            self._write_seconds = time.thread_time() - began
        if not is_written:
            super()._write_soon()

    def _may_probe_our_folder(self, job: ResolvedJob) -> bool:
        """A process that will be killed holds a write back only for a job whose own text tests for a header."""
        if _will_be_killed() and isinstance(request := job.request, wire.Compile):
            return scanner.mentions_probe(scanner.text_of(request)) and super()._may_probe_our_folder(job)
        return super()._may_probe_our_folder(job)

    def _on_failed_write(self, error: ConfigError) -> None:
        _warn(str(error))


_recorders: per_process.PerProcess[weakref.WeakSet[_AddingRecorder]] = per_process.PerProcess(weakref.WeakSet)
_for_logger = per_process.PerProcess(lambda: Helpers("log", 1))


def _on_own_thread(call: Callable[[], object], patience: float | None = None) -> None:
    """Makes a call that takes a recorder's locks on a new thread, and waits for it, for at most `patience` seconds.

    The caller's thread must not hold those locks, since a signal handler may cancel a job or close the pool on it.
    A finalizer may do so even on a recorder's thread, which therefore does not wait.
    """
    if sys.is_finalizing():  # no thread runs any more
        return
    thread = Helpers("record", 1)
    thread.run(call)
    if threading.current_thread().name != "nvrtcpool-record":
        thread.join(patience)


def _will_be_killed() -> bool:
    """Whether this is a process of a `multiprocessing.Pool`. Under `spawn` it becomes one only after its imports."""
    return multiprocessing.current_process().daemon


def _close_all() -> None:
    """Writes the last jobs of the pools that nobody has closed."""
    for recorder in list(_recorders.get()):
        recorder.close()


def _warn(why: str) -> None:
    """Warns on a helper thread, since the delivery thread must not run the user's logging handlers."""
    _for_logger.get().run(partial(_warn_once, why))


@cache
def _warn_once(why: str) -> None:
    log.warning("nvrtcpool cannot record every job in %s: %s", RECORD_VARIABLE, why)
