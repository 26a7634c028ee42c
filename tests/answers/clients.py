"""The three ways to have a case compiled, and the oracle. Each future gives an `Answer`, or `DIED`."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client
from pathlib import Path
from typing import NamedTuple

import psutil
from differences import call_of, job_of, pool_fields

import nvrtcpool
from direct import locate
from support import PATIENCE, environment, outputs

DIED = "a crash, a time-out or no memory"
COMMAND = [sys.executable, "-m", "nvrtcpool"]

_SERVERS_FLAGS = {
    "workers": lambda count: ["-j", count],
    "memory_limit": lambda size: ["--memory-limit", size] * (size != "auto"),
    "cache": lambda on: ["--no-cache"] * (not on),
    "nvrtc": lambda path: ["--nvrtc", path] * bool(path),
    "packs": lambda paths: [word for path in paths for word in ("--pack", path)],
    "pack_match": lambda rule: ["--pack-match", rule],
}
_RUNS_FLAGS = _SERVERS_FLAGS | {
    "timeout": lambda seconds: ["--timeout", seconds],
    "std_headers": lambda on: ["--std-headers"] * on,
}


class Answer(NamedTuple):
    outputs: tuple
    log: str


def flags_for(settings, spellings):
    return tuple(str(word) for name, spell in spellings.items() if name in settings for word in spell(settings[name]))


class Host:
    """nvrtc_host.py, behind the words of a `wrapper`."""

    def __init__(self, path, stack, wrapper=()):
        command = [*wrapper, sys.executable, Path(__file__).with_name("nvrtc_host.py"), path, locate()[0]]
        process = stack.enter_context(subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True))
        stack.callback(process.terminate)
        self._path, self.server = str(path), process.stdout.readline().strip()
        self._threads = ThreadPoolExecutor(64)
        stack.callback(self._threads.shutdown, wait=False)

    def submit(self, call):
        """Returns once the call is about to be made."""
        connection = Client(self._path)
        connection.send(call)
        try:
            process = psutil.Process(connection.recv())
        except psutil.NoSuchProcess:  # it has answered already
            process = None
        future = self._threads.submit(self._receive, connection)
        future.process = process
        return future

    @staticmethod
    def _receive(connection):
        with connection, suppress(EOFError):
            result = connection.recv()
            if "NVRTC was " in result.log or "NVRTC ran out of memory" in result.log:
                return DIED
            return Answer((None,) * 3 if result.status else outputs(result), result.log)
        return DIED


class Local:
    """A pool for each set of the pool's settings. They all share one cache."""

    lacks = frozenset()

    def __init__(self, folder, counts):
        self._folder, self.counts, self._stack = folder, counts, ExitStack()
        self._opened = {}

    def submit(self, case, twin):
        """A `twin` is a second pool with the same settings."""
        os.chdir(case["directory"])
        return self.pool(case, twin).submit(job_of(case))

    def pack(self, cases):
        """The paths of new packs, which hold the cases that can be packed."""
        paths = [self._new_path() for _ in cases]
        for case, path in zip(cases, paths, strict=True):
            os.chdir(case["directory"])
            self.pool(case, twin=False).pack([job_of(case)], path)
        return paths

    def pool(self, case, twin):
        settings = pool_fields(case)
        return self._once(("pool", settings, twin), lambda: self._closing(self._open(settings, twin)))

    def answer(self, future, case):
        assert future.job.tag == case.get("tag")
        if isinstance(error := future.exception(PATIENCE), nvrtcpool.CompileError):
            if type(error) is not nvrtcpool.CompileError:
                assert not error.cached
                return DIED
            self.counts["remembered errors"] += error.cached
            for each in (each for each in error.diagnostics if each.stage == "assembler" and each.line):
                assert each.file == case["name"] and "bad%0" in future.job.source.split("\n")[each.line - 1]
            return Answer((None,) * 3, error.log)
        binary = future.result()
        self.counts.update(["cached" if binary.cached else "rescued" if binary.fallback else binary.method])
        self.counts["served compatibly"] += binary.origin == "pack" and "packed" in case
        assert list(binary.lowered_names) == list(case.get("name_expressions", ()))
        assert binary.method == "plain" or case.get("pool.accelerate", True)
        assert binary.ltoir or (binary.fallback is not None) == (b"cured" in binary.ptx)
        return Answer(outputs(binary), binary.log)

    def cancel(self, future):
        return future.cancel()

    def close(self):
        self._stack.close()
        self._opened.clear()

    def __len__(self):
        return len(self._opened)

    def _open(self, settings, twin):
        return nvrtcpool.Pool(**settings)

    def _closing(self, pool):
        self._stack.callback(pool.close, cancel=True)
        return pool

    def _once(self, identity, make):
        if repr(identity) not in self._opened:
            self._opened[repr(identity)] = make()
        return self._opened[repr(identity)]

    def _new_path(self):
        return self._folder / os.urandom(4).hex()


class Connected(Local):
    """Pools whose settings are all the client's share one server."""

    lacks = frozenset({"pool.cache_key"})

    def _open(self, settings, twin):
        flags = flags_for(settings, _SERVERS_FLAGS)
        path = self._once(("server", flags, twin), lambda: self._serve(flags))
        return nvrtcpool.connect(
            path, **{name: value for name, value in settings.items() if name not in _SERVERS_FLAGS}
        )

    def _serve(self, flags):
        command = [*COMMAND, "serve", "--socket", path := self._new_path(), *flags]
        server = self._stack.enter_context(subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE))
        self._stack.callback(server.send_signal, signal.SIGTERM)
        assert server.stderr.readline().startswith(b"Listening")
        return path


class Run(Local):
    """The program makes the oracle's very call, but leaves the standard headers to `run`."""

    lacks = frozenset({"timeout", "std_headers", "tag", "pool.cache_key", "pool.accelerate", "pool.fallbacks"})

    def submit(self, case, twin):
        return self._host(case, twin).submit(call_of(case | {"pool.std_headers": False}))

    def pool(self, case, twin):
        server = self._host(case, twin).server
        return self._once(server, lambda: self._closing(nvrtcpool.connect(server)))

    def pack(self, cases):
        with ExitStack() as stack:
            wrapper = [
                *COMMAND,
                "run",
                *flags_for(pool_fields(cases[0]), _RUNS_FLAGS),
                "--record",
                path := self._new_path(),
                "--",
            ]
            host = Host(self._new_path(), stack, wrapper)
            for future in [host.submit(call_of(case | {"pool.std_headers": False})) for case in cases]:
                future.result(PATIENCE)
        return [path]

    def answer(self, future, case):
        return future.result(PATIENCE)

    def cancel(self, future):
        with suppress(psutil.NoSuchProcess):
            if future.process:
                future.process.kill()
        return True

    def _host(self, case, twin):
        flags = flags_for(pool_fields(case), _RUNS_FLAGS)
        wrapper = [*COMMAND, "run", *flags, "--"]
        return self._once((flags, twin), lambda: Host(self._new_path(), self._stack, wrapper))
