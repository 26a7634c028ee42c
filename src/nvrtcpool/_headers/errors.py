"""Why a job's exact result cannot be had."""


class LeftOut(Exception):
    """A job must stay out of a pack, because no result is known to be exactly its own. The argument says why.

    A Ray node catches this too, for a job that is not for a pack, and then compiles among an approximate copy.
    """


def reads_another_file(path: str) -> LeftOut:
    """The error for a compile that needed a file which its job's tree does not hold."""
    return LeftOut(f"it reads {path}, which its pack does not hold. If that is yours, pack the job from its source")
