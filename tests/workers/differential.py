"""Compares a pool's results with NVRTC's in a fresh process."""

import re

from support import direct_all, outputs, run_together

STORE = 'extern "C" __global__ void k(int *o) { *o = %s; }\n'


def check(pool, jobs, compared=list, run=run_together):
    """Returns each job's outcome."""
    outcomes = run(pool, jobs)
    references = direct_all(list(map(_call, compared(jobs))))
    for job, outcome, expected in zip(compared(jobs), compared(outcomes), references, strict=True):
        got = (None, None, None) if isinstance(outcome, Exception) else outputs(outcome)
        assert (got, _untimed(outcome.log)) == (outputs(expected), _untimed(expected.log)), repr(job.source)
    return outcomes


def one_by_one(pool, jobs):
    return [(future := pool.submit(job)).exception() or future.result() for job in jobs]


def _call(job):
    flags = [*(flag for flag in job.options if flag != "--pch"), *(f"-I{folder}" for folder in job.include_dirs)]
    flags += (f"-D{name}" if value is None else f"-D{name}={value}" for name, value in job.defines.items())
    fields = {"name": job.name, "headers": dict(job.headers), "name_expressions": job.name_expressions}
    return {"source": job.source, "flags": flags, **fields}


def _untimed(log):
    return re.sub(r"Compile time = .*", "", log)
