"""Tunes a tiled matmul: the pool compiles the next candidates while the GPU times this one.

Without a GPU it ranks the candidates by their resources. One candidate crashes NVRTC, and costs only itself.
"""

import argparse
import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nvrtcpool

SIZE = 1024
SPACE = {"TX": (8, 16, 32), "TY": (4, 8, 16, 32), "WORK": (1, 2, 4, 8), "DEPTH": (4, 8, 16, 32)}
QUICK_SPACE = {"TX": (8, 32), "TY": (8, 32), "WORK": (2, 8), "DEPTH": (8,)}


class Candidate(NamedTuple):
    score: tuple[float, ...]  # lower is better
    description: str
    config: dict[str, int]


class Bench:
    """Checks and times candidates on the first GPU."""

    def __init__(self) -> None:
        from cuda.core import Device

        self.device = Device()
        self.device.set_current()
        self.stream = self.device.create_stream()
        a, b = np.random.default_rng(0).random((2, SIZE, SIZE), np.float32)
        self.expected = a @ b
        self.c, self.a, self.b = (self.device.allocate(a.nbytes, stream=self.stream) for _ in range(3))
        self.stream.sync()
        self.copy("HtoD", self.a.handle, a)
        self.copy("HtoD", self.b.handle, b)

    def copy(self, direction: str, to: object, source: object) -> None:
        from cuda.bindings import driver

        (status,) = getattr(driver, f"cuMemcpy{direction}")(to, source, self.expected.nbytes)
        if status:
            raise RuntimeError(f"the copy failed: {status}")

    def milliseconds(self, binary: nvrtcpool.Binary, grid: tuple[int, ...], block: tuple[int, ...]) -> float | None:
        """The best time of five launches, or None if the result is wrong."""
        from cuda.core import EventOptions, LaunchConfig, launch

        kernel, config = binary.to_object_code().get_kernel("matmul"), LaunchConfig(grid=grid, block=block)
        result = np.zeros_like(self.expected)
        times: list[float] = []
        self.copy("HtoD", self.c.handle, result)
        self.device.sync()
        for _ in range(5):
            start = self.stream.record(options=EventOptions(timing_enabled=True))
            launch(self.stream, config, kernel, self.c, self.a, self.b, np.int32(SIZE))
            end = self.stream.record(options=EventOptions(timing_enabled=True))
            end.sync()
            times.append(end - start)
        self.copy("DtoH", result, self.c.handle)
        return min(times) if np.allclose(result, self.expected, rtol=1e-4) else None


def search(outcomes: Iterable[nvrtcpool.Outcome], target: nvrtcpool.Target, bench: Bench | None) -> Iterator[Candidate]:
    """Scores each candidate that compiles, can be launched, and gives the right result."""
    seen = set()
    for outcome in outcomes:
        config = outcome.job.tag
        if not outcome.ok:
            if isinstance(outcome.error, nvrtcpool.CompilerCrash):
                print(f"skipped {config}: {outcome.error}")
            continue
        binary = outcome.result()
        kernel, block = binary.kernels["matmul"], (config["TX"], config["TY"])
        grid = tuple(SIZE // (threads * config["WORK"]) for threads in block)
        if target.violations(kernel, grid, block) or kernel.stack_bytes or kernel.code_digest in seen:
            continue  # it cannot launch, it spills, or it is the same code as another
        seen.add(kernel.code_digest)
        if bench is None:
            occupancy = target.occupancy(kernel, block).fraction
            description = f"{occupancy:.0%} occupancy, {kernel.registers} registers"
            yield Candidate((-occupancy, -config["WORK"]), description, config)
        elif (milliseconds := bench.milliseconds(binary, grid, block)) is None:
            print(f"skipped {config}: its result is wrong")
        else:
            yield Candidate((milliseconds,), f"{milliseconds:.3f} ms", config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="search a few candidates only")
    parser.add_argument("--serial", action="store_true", help="compile one candidate, time it, then compile the next")
    arguments = parser.parse_args()
    try:
        target, bench = nvrtcpool.Target.native(), Bench()
    except nvrtcpool.ConfigError:
        print("There is no GPU, so the candidates are ranked by their resources on sm_90.")
        target, bench = nvrtcpool.Target.of("sm_90"), None

    space = QUICK_SPACE if arguments.quick else SPACE
    configs = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
    jobs = (nvrtcpool.Job.from_file(Path(__file__).with_name("matmul.cu"), defines=c, tag=c) for c in configs)
    began = time.perf_counter()
    with nvrtcpool.Pool(arch=target.arch, timeout=60, cache=False) as pool:  # no cache, so that runs can be compared
        outcomes = pool.map(jobs, ordered=False, prefetch=1 if arguments.serial else None)
        ranking = sorted(search(outcomes, target, bench), key=lambda candidate: candidate.score)
    print(f"{len(ranking)} of {len(configs)} candidates ranked in {time.perf_counter() - began:.1f} s. The best:")
    for _, description, config in ranking[:5]:
        print(f"  {description}  {config}")


if __name__ == "__main__":
    main()
