"""Which results may be kept, and which jobs a kept result serves. These are the rules of the cache and of packs.

Which files a compile reads is known only afterwards, so an entry lists them, and serves only while they are unchanged.
"""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nvrtcpool_worker.common import files, printed, wire
from nvrtcpool_worker.common.flag_table import CACHE, Facts
from nvrtcpool_worker.common.flags import parse

from .._resolve.resolver import ResolvedJob
from .keys import FAILED, failure_key, fallback_key
from .path_uses import TextOf
from .roots import Grouped, Pins, folders_of, grouped, pins


class Entry(NamedTuple):
    key: str
    earlier: tuple[str, ...]  # the variants of the other entries that the cache has under this key
    pins: Pins
    dependencies: Grouped
    log: str
    outputs: dict[str, bytes]
    lowered_names: dict[str, str]
    seconds: float
    method: wire.Method
    explanation: str
    fallback: tuple[str, ...] | None

    @classmethod
    def of(cls, key: str, job: ResolvedJob, result: wire.Result, text_of: TextOf | None = None) -> "Entry":
        """`text_of` gives the user's headers, if they do not lie at their paths."""
        assert is_worth_keeping(job, result) and result.dependencies is not None
        key = failure_key(key) if result.status else fallback_key(key, job) if result.fallback else key
        folders = folders_of(job)
        groups = grouped(result.dependencies, folders)
        made = result.log, result.outputs, result.lowered_names, result.seconds, result.method, result.explanation
        return cls(key, (), pins(job, folders, groups, result, text_of), groups, *made, result.fallback)

    @property
    def variant(self) -> str:
        """Tells the entries of one key apart."""
        contents = [[each[:2] for each in group] for group in self.dependencies]
        return files.digest_of(wire.pack((self.pins, contents)))[:8].hex()


def keys_to_try(key: str, job: ResolvedJob) -> tuple[str, ...]:
    keys = (key, fallback_key(key, job)) if job.fallbacks else (key,)
    return (*keys, failure_key(key)) if _is_verbatim(job) else keys


def first_to_serve(entries: Iterable[Entry], key: str, job: ResolvedJob) -> wire.Result | str | None:
    """The result of the first entry that serves the job, or else what is wrong with the first entry."""
    reason = None
    for entry in entries:
        if (objection := _objection(entry, job)) is None:
            return _result(entry, key, job)
        reason = reason or objection
    return reason


def is_worth_keeping(job: ResolvedJob, result: wire.Result) -> bool:
    """Jitify finds a kernel's headers by compiles that must fail, for want of a header, and those take seconds."""
    if result.status is None:
        return True
    return result.status == FAILED and _is_verbatim(job) and printed.missing_header(result.log) is not None


def why_uncacheable(job: ResolvedJob) -> str:
    flag = _first_flag(job, lambda facts: CACHE not in facts.safe)
    return job.settings.why_uncacheable or f"the flag {flag} cannot be cached"


def why_no_entry(job: ResolvedJob, reason: str = "no entry has this source, these flags and this NVRTC") -> str:
    if job.settings.records_paths and isinstance(job.request, wire.Compile):
        return f"{reason} in {job.directory}, a path that {flag_that_records_paths(job)} records"
    return reason


def flag_that_records_paths(job: ResolvedJob) -> str:
    return _first_flag(job, lambda facts: facts.paths)


def _first_flag(job: ResolvedJob, test: Callable[[Facts], bool]) -> str:
    """A flag that lacks its value may have taken the flag that we look for."""
    return next((" ".join(each.words) for each in parse(job.settings.flags) if test(each.facts)), "(unknown)")


def _is_verbatim(job: ResolvedJob) -> bool:
    return isinstance(job.request, wire.Compile) and job.request.verbatim


def _result(entry: Entry, key: str, job: ResolvedJob) -> wire.Result:
    folders = folders_of(job)
    groups = list(zip((*folders.roots, ""), entry.dependencies, strict=True))
    read = tuple(
        os.path.join(root, path)
        for root, group in groups[folders.toolkit_roots :]
        for path, digest, _ in group
        if files.is_contents(digest)
    )
    dependencies = None
    if job.for_pack:  # listing the toolkit's would slow every hit down
        dependencies = tuple((os.path.join(root, each[0]), *each[1:]) for root, group in groups for each in group)
    status = FAILED if entry.key != key and entry.key == failure_key(key) else None
    made = entry.log, entry.outputs, entry.lowered_names, entry.seconds, dependencies, entry.method, entry.explanation
    return wire.Result(status, *made, read=read, cached=True, fallback=entry.fallback)


def _wants_lto(job: ResolvedJob) -> bool:
    return any(flag.name == "dlink-time-opt" for flag in parse(job.request.flags))


def _objection(entry: Entry, job: ResolvedJob) -> str | None:
    if entry.method != "plain" and isinstance(job.request, wire.Compile) and not job.request.accelerate:
        return f"its entry was made with a speed-up ({entry.method}), and accelerate is off"
    if not entry.outputs.keys() & {"cubin", "ltoir"} and len(entry.outputs.get("ptx", b"")) <= 1 and _wants_lto(job):
        return "its entry lacks the LTO IR, which an earlier release could not get from NVRTC 11"
    folders = folders_of(job)
    given = 0 if job.toolkit.library else folders.toolkit_roots  # without an NVRTC, a pack's toolkit is taken as given
    roots = folders.roots[given:]
    for pin, root in zip(entry.pins[given:], roots, strict=True):
        if pin not in (None, root):
            return f"its entry may record the path {pin}, which is now {root}"
    for group, folder in zip(entry.dependencies[given:], (*roots, job.directory), strict=True):
        if group and (path := files.first_change(group, folder)):
            return f"{path} has changed, appeared or gone"
    return None
