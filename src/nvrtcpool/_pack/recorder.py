"""Records a server's jobs in a pack. The file is written again from time to time, in case `run` itself is killed."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial

from nvrtcpool_worker.common import scanner, wire
from nvrtcpool_worker.common.flags import parse, search_path

from .._base.errors import ConfigError
from .._base.threads import Helpers
from .._cache import Keys, is_worth_keeping
from .._resolve.resolver import ResolvedJob
from .contents import Contents
from .jobs import LeftOut

_REST = 20  # times as long as a write took, before the next write
_TICK_SECONDS = 0.01  # of the clock that stamps files

# Waits until no job that passes the test is in flight, and keeps new jobs waiting.
WhileNone = Callable[[Callable[[ResolvedJob], bool]], AbstractContextManager[None]]


class Recorder:
    def __init__(self, path: object, keys: Keys) -> None:
        self._contents = Contents(path, keys)
        self.path = self._contents.path
        self.left_out: Counter[str] = Counter()  # by the reason
        self._adding, self._writing = threading.Lock(), threading.Lock()
        self._thread, self._written = Helpers("record", 1), 0
        self._is_new = not os.path.exists(self.path)
        if self._is_new:
            self._contents.write()

    def abandon(self) -> None:
        """For a command that never started."""
        if self._is_new:
            with suppress(OSError):
                os.unlink(self.path)

    def add(self, job: ResolvedJob, result: wire.Result, while_none: WhileNone) -> None:
        """Call it before the program has its answer, since the program may then delete the job's headers."""
        if isinstance(job.request, wire.Link) or not is_worth_keeping(job, result):
            return
        with self._adding:
            try:
                if self._contents.add(job, result, first_stays=True):
                    self._thread.run(partial(self._write_meanwhile, while_none))
            except Exception as exception:  # the program must get its binary all the same
                self.left_out[str(exception) if isinstance(exception, LeftOut) else repr(exception)] += 1

    def finish(self) -> int:
        """The number of jobs. Without any, an earlier pack stays as it is. Raises ConfigError."""
        with self._writing:
            if (count := len(self._contents.items)) > self._written:
                self._contents.write()
                self._written = count
            return count

    def _write_meanwhile(self, while_none: WhileNone) -> None:
        if (count := len(self._contents.items)) <= self._written:
            return
        began = time.thread_time()
        with suppress(ConfigError):  # `finish` tries again
            data = self._contents.encode()
            with while_none(self._may_probe_our_folder), self._writing:
                if count > self._written:
                    self._contents.write(data)
                    self._written = count
                    time.sleep(_TICK_SECONDS)
        time.sleep(_REST * (time.thread_time() - began + _TICK_SECONDS))

    def _may_probe_our_folder(self, job: ResolvedJob) -> bool:
        """A write changes the pack's folder. The result of a compile that probed it meanwhile could not be kept."""
        if isinstance(request := job.request, wire.Link) or not scanner.may_read_files(request):
            return False
        folders = os.path.dirname(request.name), *search_path(parse(request.flags))
        paths = (os.path.realpath(os.path.join(request.directory, each)) for each in folders)
        ours = os.path.dirname(self.path)
        return any(os.path.commonpath([each, ours]) == (each if os.path.isdir(each) else ours) for each in paths)
