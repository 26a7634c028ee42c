"""Mistakes that mypy must find. `make lint` checks this file, and fails on an `ignore` that is not needed."""

import nvrtcpool


async def misspell(pool: nvrtcpool.BasePool) -> None:
    nvrtcpool.compile("", defnies={})  # type: ignore[call-arg]
    pool.compile("", defnies={})  # type: ignore[call-arg]
    pool.submit("", timeout="1")  # type: ignore[arg-type]
    await pool.acompile("", defnies={})  # type: ignore[call-arg]
    nvrtcpool.Job.from_file("k.cu", defnies={})  # type: ignore[call-arg]
    nvrtcpool.connect(cache=False)  # type: ignore[call-arg]
    await misspell(nvrtcpool.Pool())
    await misspell(nvrtcpool.connect())
