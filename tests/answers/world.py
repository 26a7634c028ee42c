"""The files that the cases read, and what NVRTC makes of a case while they are as they are."""

import tempfile
from pathlib import Path

from clients import DIED, Host
from differences import CURE, HEADERS, SHORT, SMALL, USUAL, call_of, job_of, placed, pool_fields

import nvrtcpool
from direct import locate
from support import PATIENCE, ROOT


class World:
    def __init__(self, stack):
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._oracle, self._known, self._files = Host(self.root / "oracle", stack), {}, {}
        for folder in ("a/src", *HEADERS):
            (self.root / folder).mkdir(parents=True)
            self.write(folder, HEADERS.get(folder))
        (self.root / "link").symlink_to("a")
        # `make soak` and CI install another release. Without one, the same release by another path has to do.
        other = max(ROOT.glob(".toolkits/13*/*/*/lib/libnvrtc.so.*"), default=locate()[0])
        (self.root / "other_nvrtc").symlink_to(other)
        usual = placed(USUAL, self.root)
        with nvrtcpool.Pool(**pool_fields(usual), cache=False) as pool:
            assert pool.pack([job_of(usual)], self.root / "usual.pack") == []

    def look_alikes(self, difference, background):
        shared = USUAL | background | difference.shows_with
        return [placed(shared | {difference.setting: value}, self.root) for value in difference.values]

    def write(self, folder, text):
        """The folder's cfg.h. None removes it."""
        if text is None:
            (self.root / folder / "cfg.h").unlink(missing_ok=True)
        else:
            (self.root / "new").write_text(text)
            (self.root / "new").rename(self.root / folder / "cfg.h")
        self._files[folder] = text

    def right_answers(self, case, may_die=False):
        """NVRTC's own answer, or after a death the fallback's. Where a death is not certain, either is right."""
        may_die |= SHORT in (case.get("timeout"), case.get("pool.timeout")) or case.get("pool.memory_limit") == SMALL
        own = self.answer(case)
        if own != DIED and not may_die:
            return [own]
        rescued = self.answer(case, CURE) if case.get("pool.fallbacks") else DIED
        if rescued != DIED and not any(rescued.outputs):  # the first error is the one that is raised
            rescued = DIED
        return [own, rescued, DIED] if may_die else [rescued]

    def answer(self, case, more_flags=()):
        options = tuple(flag for flag in case.get("options", ()) if flag != "--pch")  # which would leave files
        call = call_of(case | {"options": options}, more_flags)
        if (key := repr((call, self._files))) not in self._known:
            self._known[key] = self._oracle.submit(call).result(PATIENCE)
        return self._known[key]
