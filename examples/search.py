"""A best-first search for a good filter kernel. It needs no GPU, so it scores each candidate by its resources."""

import difflib
import re
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

import nvrtcpool

KERNEL = """extern "C" __global__ void __launch_bounds__(%(threads)d) filter(float *out, const float *in) {
  float sum[%(work)d] = {};
  for (int tap = 0; tap < 8; tap++)
    for (int i = 0; i < %(work)d; i++) sum[i] = %(step)s;
  for (int i = 0; i < %(work)d; i++) out[threadIdx.x * %(work)d + i] = sum[i];
}"""
# As a generator might write them: the second is the first in other words, and it misspells a function.
STEPS = "in[tap] * in[threadIdx.x + tap + i] + sum[i]", "fmaff(in[tap], in[threadIdx.x + tap + i], sum[i])"
FUNCTIONS = "fmaf", "fminf", "fmaxf", "sqrtf"
TARGET = nvrtcpool.Target.of("sm_90")


class Candidate(NamedTuple):
    threads: int
    work: int  # outputs for each thread
    step: str

    def neighbours(self) -> Iterator["Candidate"]:
        yield self._replace(threads=min(2 * self.threads, 1024))
        yield self._replace(work=min(2 * self.work, 64))
        yield from (self._replace(step=step) for step in STEPS)

    def score(self, kernel: nvrtcpool.Kernel) -> int:
        """The outputs that a multiprocessor has in hand at once. With a GPU, you would time the kernel here."""
        blocks = TARGET.occupancy(kernel, self.threads).blocks_per_sm
        return 0 if kernel.stack_bytes else blocks * self.threads * self.work

    def mended(self, error: nvrtcpool.CompileError) -> Iterator["Candidate"]:
        """Replaces each word at which the compiler points with the most similar function."""
        lines = (KERNEL % self._asdict()).split("\n")
        for fault in error.diagnostics:
            if fault.severity == "error" and fault.line and fault.column:
                word = re.split(r"\W", lines[fault.line - 1][fault.column - 1 :])[0]
                for function in difflib.get_close_matches(word, FUNCTIONS, n=1):
                    yield self._replace(step=self.step.replace(word, function))


def search(pool: nvrtcpool.BasePool, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    pending: dict[Future[nvrtcpool.Binary], tuple[Candidate, int]] = {}  # each with its parent's score
    tried: set[Candidate] = set()
    ranks: dict[str, tuple[int, int, Candidate]] = {}  # by machine code; the lowest is the best
    counts = dict.fromkeys(("mended", "duplicates", "cancelled"), 0)

    def submit(candidates: Iterable[Candidate], priority: int) -> None:
        for candidate in (each for each in candidates if each not in tried):
            tried.add(candidate)
            pending[pool.submit(KERNEL % candidate._asdict(), priority=priority)] = candidate, priority

    submit([Candidate(32, 1, STEPS[0])], priority=0)
    while (left := deadline - time.monotonic()) > 0 and (done := wait(pending, left, FIRST_COMPLETED).done):
        candidate, promise = pending.pop(future := done.pop())
        try:
            kernel = future.result().kernels["filter"]
        except nvrtcpool.CompileError as error:  # a crash or a time-out too, which has nothing to mend
            counts["mended"] += len(mended := list(candidate.mended(error)))
            submit(mended, priority=promise)
            continue
        if kernel.code_digest in ranks:
            counts["duplicates"] += 1
            continue
        score = candidate.score(kernel)
        ranks[kernel.code_digest] = -score, kernel.code_bytes, candidate  # of equal scores, the smaller code wins
        submit(candidate.neighbours(), priority=score)
        for loser in [each for each, (_, promise) in pending.items() if promise < score // 4]:
            counts["cancelled"] += loser.cancel()
            del pending[loser]
    for future in pending:  # the time is up
        future.cancel()

    print(f"{len(tried)} candidates:", ", ".join(f"{count} {what}" for what, count in counts.items()))
    for cost, size, best in sorted(ranks.values())[:1]:
        print(f"The best has {best.threads} threads with {best.work} outputs each: score {-cost}, {size} bytes of code")


if __name__ == "__main__":
    with nvrtcpool.Pool(arch=TARGET.arch, timeout=30) as pool:
        search(pool, seconds=float(sys.argv[1]) if sys.argv[1:] else 20)
