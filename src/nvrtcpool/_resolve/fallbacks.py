"""Other options to try when NVRTC dies on a job."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from nvrtcpool_worker.common.flags import parse, spell
from nvrtcpool_worker.common.wire import Compile

from .._base.errors import ConfigError
from .._model.job import AnyOptions, checked_options
from .overrides import without_lists
from .resolver import Ladder, ResolvedJob, check_words, given
from .settings import contradicts, parse_options, settings_of

Fallbacks: TypeAlias = Sequence[AnyOptions] | Literal["auto"]

# Each only lowers the optimisation, the one that rounds most like the default first. --Ofast-compile=max would rescue
# as much, but it fuses no multiply with an add.
AUTO: Ladder = (("--Ofast-compile=min",), ("--ptxas-options=--opt-level=0",))


def checked_fallbacks(fallbacks: object) -> Ladder:
    if fallbacks == "auto":
        return AUTO
    if isinstance(fallbacks, (str, bytes)) or not isinstance(fallbacks, Iterable):
        raise ConfigError(
            f"fallbacks must be 'auto', or a sequence of options such as [['-Ofc=min']], not {fallbacks!r}"
        )
    ladder = tuple(spell(parse_options(given(checked_options(options)))) for options in fallbacks)
    for rung in ladder:
        check_words(rung)
        if not rung or any(flag.name == "gpu-architecture" for flag in parse(rung)):
            raise ConfigError(f"a fallback must set something, and not the architecture: {list(rung)} will not do")
    return ladder


def with_fallback(job: ResolvedJob, rung: tuple[str, ...]) -> ResolvedJob | str:
    """The job with these flags added, or the reason why they cannot be."""
    assert isinstance(job.request, Compile)
    own = parse(job.request.flags)
    asked = [each for flag in own for each in without_lists(flag)]
    present = {flag[:2] for flag in asked}
    added = [each for flag in parse(rung) for each in without_lists(flag) if each[:2] not in present]
    if not added:
        return "adds nothing"
    if clash := next((old for old in asked for new in added if contradicts(old, new)), None):
        return f"contradicts the job's {' '.join(clash.words)}"
    flags = own + added
    settings = settings_of(flags)
    library = f"{job.toolkit.library} " if job.settings.lane.startswith("/") else ""  # in a server
    # The key knows nothing of the working directory unless the job's own outputs record it.
    keep = job.request.track and settings.cacheable and settings.records_paths <= job.settings.records_paths
    request = job.request._replace(flags=spell(flags), track=keep)
    return dataclasses.replace(job, request=request, settings=settings._replace(lane=library + settings.lane))
