"""Which kernel a sweep describes. It is the same kernel in every row, or the rows could not be compared."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from .. import Binary, ConfigError, Job, Kernel, Outcome
from ._text import fill

_EVIDENCE = 16  # binaries to see before choosing among several kernels


class KernelChoice:
    def __init__(self, job: Job, wanted: str | None) -> None:
        self._source = job.source if isinstance(job.source, str) else job.source.decode("latin-1")
        self._wanted = wanted
        self._chosen: str | None = None
        self._was_alone = False

    def settled(self, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
        """Holds the first binaries back for as long as it takes to choose."""
        held: list[Outcome] = []
        for outcome in outcomes:
            if self._chosen or not outcome.binary or not outcome.binary.kernels or self._named(outcome):
                yield outcome
                continue
            held.append(outcome)
            if len(held) == _EVIDENCE or len(_by_name(outcome.binary)) == len(held) == 1:
                yield from self._choose(held)
                held = []
        if held:
            yield from self._choose(held)

    def of(self, outcome: Outcome) -> Kernel | str:
        """The kernel, or why there is none."""
        assert outcome.binary is not None
        if named := self._named(outcome):
            return named
        if not (kernels := _by_name(outcome.binary)):
            return "there is no kernel: a template needs a name expression, such as 'scale<float, {N}>'"
        if self._was_alone and len(kernels) == 1:  # a parameter may be part of its name
            return next(iter(kernels.values()))
        return kernels.get(self._chosen or "", f"the kernel {self._chosen} is not there")

    def _named(self, outcome: Outcome) -> Kernel | None:
        assert outcome.binary is not None
        kernels = outcome.binary.kernels
        if self._wanted is None:
            return next((kernels[name] for name in outcome.job.name_expressions if name in kernels), None)
        try:
            return kernels[fill(self._wanted, outcome.job.tag)]
        except KeyError as error:
            raise ConfigError(error.args[0]) from None

    def _choose(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Chooses the kernel that the parameters change most often, or of several the first in the source."""
        versions = defaultdict(set)
        for binary in filter(None, (outcome.binary for outcome in outcomes)):
            for name, kernel in _by_name(binary).items():
                versions[name].add((binary.arch, kernel.code_digest, kernel.shared_bytes))

        def rank(name: str) -> tuple[int, int, str]:
            declared = re.search(rf"\b{re.escape(name.rpartition('::')[2])}\s*\(", self._source)
            return -len(versions[name]), declared.start() if declared else len(self._source), name

        self._chosen, self._was_alone = min(versions, key=rank), len(versions) == 1
        return outcomes


def _by_name(binary: Binary) -> dict[str, Kernel]:
    """A symbol changes with the types of the arguments, so it serves only where a name is shared."""
    kernels = {kernel.symbol: kernel for kernel in binary.kernels.values()}
    names = [kernel.name for kernel in kernels.values()]
    return {kernel.name if names.count(kernel.name) == 1 else symbol: kernel for symbol, kernel in kernels.items()}
