"""Compiles a job among copies of its files, and tells what the job would give among the files themselves.

The copies' folder is cut out of the log, and must be in no output. It could also reach the code, through `__FILE__`. So
each file that was read must have a relative path, or its right label, or a path that by the cache's rules no code sees.

The source is compiled without a label first, because NVRTC warns of unused names only in a main file that has none. If
its path turns out to matter, it is compiled again with a label.
"""

from dataclasses import replace

from nvrtcpool_worker.common import files, wire
from nvrtcpool_worker.common.flags import parse
from nvrtcpool_worker.common.paths import in_toolkit
from nvrtcpool_worker.common.reasons import WhyMissed

from .._base.text import labelled
from .._cache import is_worth_keeping
from .._cache.roots import hidden_from_code, paths_in
from .._pack.jobs import LeftOut, placeholder_read_by, reads_another_file
from .._resolve.resolver import ResolvedJob
from .copy import Copy, can_label
from .relocated import redirections, texts_of

_ONLY_IN_PLACE = "its result may depend on the paths of its files, so it can be rebuilt only where they lie"


class Trial:
    def __init__(self, copy: Copy, job: ResolvedJob) -> None:
        assert isinstance(job.request, wire.Compile)
        self.copy, self._request = copy, job.request
        self._redirections = copy.redirections | redirections(texts_of(job.request), copy.tree.files, self._moved)
        self._first: wire.Result | None = None  # without the source's label
        # The job to compile next. The cache stays out of it, since a hit does not say how each path was spelled.
        why = WhyMissed.PACK_BUILD()
        settings = job.settings._replace(cacheable=False, why_uncacheable=why)
        self.job = replace(job, request=self._among_copies(), settings=settings)

    def after(self, result: wire.Result) -> wire.Result | None:
        """The job's own result, or None if `job` has changed and must be compiled. Raises LeftOut."""
        result = self._without_root_in_log(result)
        if placeholder := placeholder_read_by(result):
            raise reads_another_file(self.copy.original_path(placeholder))
        if result.dependencies is None or not is_worth_keeping(self.job, result):
            return result
        dependencies, name = self._original_dependencies(result.dependencies), self._request.name
        read = [self.copy.original_path(each) for each in result.read or () if self._is_copy(each)]
        self._check_labels_can_do(read, is_known=result.read is not None)
        unlabelled = [path for path in read if path.startswith("/") and not self.copy.label_of(path)]
        is_hidden = hidden_from_code(self.job, result)
        if not all(is_hidden(self._moved(path)) for path in unlabelled):
            raise LeftOut(_ONLY_IN_PLACE)

        name_is_hidden, shows_root = not name.startswith("/") or is_hidden(self._moved(name)), self._shows_root(result)
        if self._first:
            result = self._with_first_log(result, self._first, name_is_hidden=name_is_hidden)
        elif (shows_root or not name_is_hidden) and can_label(name) and not self._mentions(b"__BASE_FILE__", read):
            assert isinstance(self.job.request, wire.Compile)
            request = self.job.request._replace(source=labelled(name, self._request.source))
            self._first, self.job = result, replace(self.job, request=request)
            return None
        if shows_root or not (name_is_hidden or self._first):
            raise LeftOut(_ONLY_IN_PLACE)
        return result._replace(dependencies=dependencies, read=tuple(read))

    def _moved(self, path: str) -> str:
        return self.copy.root + path if path.startswith("/") and not self._in_toolkit(path) else path

    def _in_toolkit(self, path: str) -> bool:
        return in_toolkit(path, self._request.toolkit_dirs)

    def _among_copies(self) -> wire.Compile:
        request, flags = self._request, list[str]()
        for flag in parse(request.flags):
            is_path = flag.name == "include-path" or (flag.name == "pre-include" and flag.value not in request.headers)
            flags += [f"--{flag.name}={self._moved(flag.value)}"] if is_path else flag.words
        headers = self._redirections | request.headers
        return request._replace(
            name=self._moved(request.name), flags=tuple(flags), headers=headers, directory=self.copy.directory
        )

    def _is_copy(self, path: str) -> bool:
        return not (path in self._redirections or path in self._request.headers or self._in_toolkit(path))

    def _without_root_in_log(self, result: wire.Result) -> wire.Result:
        root = self.copy.root
        logs = {"log": result.outputs["log"].replace(wire.to_c(root), b"")} if "log" in result.outputs else {}
        return result._replace(log=result.log.replace(root, ""), outputs=result.outputs | logs)

    def _shows_root(self, result: wire.Result) -> bool:
        return bool(paths_in(result, [self.copy.root]))

    def _original_dependencies(self, dependencies: tuple[wire.Dependency, ...]) -> tuple[wire.Dependency, ...]:
        """The copies' signatures still say which paths are one file."""
        found: dict[str, wire.Dependency] = {}
        for path, digest, signature in dependencies:
            original = self.copy.original_path(path)
            if path in self._redirections:  # if its file was read, its copy is listed too
                found.setdefault(path, (path, files.UNREAD, None))
                continue
            if digest == files.ABSENT and any(each.startswith(f"{path}/") for each in self._redirections):
                raise LeftOut(_ONLY_IN_PLACE)  # it probed an absolute path, whose folder this machine lacks
            if files.is_contents(digest) and not self._in_toolkit(path):
                digest = self.copy.original_digest(path, digest)
            found[original] = original, digest, signature and files.which_file(signature)
        return tuple(found.values())

    def _check_labels_can_do(self, read: list[str], *, is_known: bool) -> None:
        name = wire.to_c(self._request.name)
        has_wrong_label = any(self.copy.label_of(path) not in (None, path) for path in read)
        # A redirection puts its header one level deeper. And a `#line` that names the source keeps it the main file.
        sees_redirection = self._redirections and self._mentions(b"__INCLUDE_LEVEL__", read)
        names_source = name.startswith(b"/") and self._mentions(b'"%s"' % name, read)
        if not is_known or has_wrong_label or sees_redirection or names_source:
            raise LeftOut(_ONLY_IN_PLACE)

    def _mentions(self, word: bytes, read: list[str]) -> bool:
        texts = [*texts_of(self._request), *(self.copy.tree.files.get(path, b"") for path in read)]
        return any(word in text for text in texts)

    @staticmethod
    def _with_first_log(result: wire.Result, first: wire.Result, *, name_is_hidden: bool) -> wire.Result:
        """The first log has all the warnings. It is the true log unless the code could see the source's path."""
        if (result.status, result.fallback) != (first.status, first.fallback):
            raise LeftOut(_ONLY_IN_PLACE)
        if not name_is_hidden and result.log != first.log:
            raise LeftOut(_ONLY_IN_PLACE)
        logs = {"log": first.outputs["log"]} if "log" in first.outputs else {}
        method = result.method if first.method == "plain" else first.method
        return result._replace(log=first.log, method=method, outputs=result.outputs | logs)
