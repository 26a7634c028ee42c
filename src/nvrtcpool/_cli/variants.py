"""Works out the compiles that `compile` needs for each source, from --arch, -arch, -code and -gencode.

Those flags ask for *pieces*: the cubins, PTX and LTO IR that a fatbin can hold. A *variant* is the options of the job
that makes one piece. Only a fatbin may have more than one.
"""

import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from nvrtcpool_worker.common import flags

from .. import ConfigError, Options, Outcome
from .._base.arch import NATIVE, normalise, real, virtual
from . import shared
from .compile_arguments import where_written

_REPORT = re.compile(r"^(?:ptxas info|.* bytes stack frame,).*\n?", re.MULTILINE)  # of -Xptxas -v
_SECOND_GPU_NAME = re.compile(r"^ptxas warning *: incompatible redefinition for option 'gpu-name'.*\n?", re.MULTILINE)


class Piece(NamedTuple):
    """One piece of a fatbin, as in nvcc's -gencode."""

    arch: str  # whose features the source may use
    code: str  # the GPU that it is assembled for, or compute_NN for PTX, or lto_NN for LTO IR
    portable_for: str | None = None  # the architecture with a suffix beside which nvcc adds this PTX


class Variant(NamedTuple):
    """The options of the job that makes one piece, and what is needed to find that piece in the job's binary."""

    options: Options
    later_gpu: str | None  # if ptxas assembles for another GPU than NVRTC compiled for
    name: str  # its piece's code
    portable_for: str | None = None  # as in its piece. The PTX is assembled too, only to see that it can be

    def corrected(self, outcome: Outcome) -> Outcome:
        """Trims a job's outcome to the piece that was asked for: its architecture, its outputs and its log."""
        if not ((self.later_gpu or self.portable_for) and (binary := outcome.binary)):
            return outcome
        if not self.later_gpu:
            return replace(outcome, binary=replace(binary, arch=self.name, cubin=None, log=_REPORT.sub("", binary.log)))
        # ptxas takes the later of two GPUs, and warns of a repeated flag that we added, not the user.
        return replace(outcome, binary=replace(binary, arch=self.later_gpu, log=_SECOND_GPU_NAME.sub("", binary.log)))


def advice_on(failed: list[Variant]) -> str | None:
    """Advice for when only the PTX that nvcc adds for later GPUs has failed to compile. Otherwise None."""
    if not (all(variant.portable_for for variant in failed) and (arch := failed[0].portable_for)):
        return None
    alone = f"-gencode arch={virtual(arch)},code={arch}"
    return f"as in nvcc, -fatbin -arch={arch} adds PTX for {failed[0].name}. To do without, write {alone}"


def variants_of(given: Namespace, kinds: list[str]) -> list[Variant]:
    """The variants for these arguments. Raises ConfigError if there are several and the output is no fatbin."""
    text = ",".join(given.options)
    pieces = list(_pieces(given)) or [Piece(shared.arch_in(text) or NATIVE, "")]
    asked = Options.parse(text, shared.arch_in(text) or pieces[0].arch)
    has_lto = bool(asked.lto or flags.values(given.flags, "dlink-time-opt"))
    pieces = _needed(pieces, kinds, has_lto)
    if len(pieces) > 1 and kinds != ["fatbin"]:
        raise ConfigError(
            f"compile takes one architecture, not {' and '.join(piece.code for piece in pieces)}, unless it writes "
            "only a fatbin: give -o FILE.fatbin, or run it for each"
            + where_written(given, "-arch --arch --gpu-architecture -gencode")
        )
    own = flags.spell(flag for flag in given.flags if flag.name != "gpu-architecture")

    def variant(arch: str, code: str, portable_for: str | None = None) -> Variant:
        is_assembled = code.startswith("sm_")
        later_gpu = code if is_assembled and code != real(arch) else None
        typed = Options.parse(text, real(arch) if is_assembled or portable_for else arch)
        extra = (*typed.extra, *own, *([f"-Xptxas=--gpu-name={later_gpu}"] if later_gpu else []))
        adds_lto = ("ltoir" in kinds or code.startswith("lto_")) and not has_lto
        return Variant(replace(typed, extra=extra, lto=True if adds_lto else typed.lto), later_gpu, code, portable_for)

    # With -fatbin, nvcc puts PTX beside each piece of LTO IR. That takes an architecture by name.
    if has_lto and given.wants_ptx_too and all(piece.arch.startswith("compute_") for piece in pieces):
        in_lto = [variant(arch, _lto(arch)) for arch, *_ in pieces]
        return [*map(_as_ptx, in_lto), *in_lto]
    return [variant(*piece) for piece in pieces]


def _as_ptx(in_lto: Variant) -> Variant:
    """The variant for the relocatable PTX that nvcc puts beside LTO IR. NVRTC does not give both in one compile."""
    extra = flags.spell(flag for flag in flags.parse(in_lto.options.extra) if flag.name != "dlink-time-opt")
    return Variant(replace(in_lto.options, extra=extra, lto=None, rdc=True), None, str(in_lto.options.arch))


def _pieces(given: Namespace) -> Iterator[Piece]:
    """Every piece that the arguments ask for, perhaps with repeats."""
    yield from (Piece(virtual(arch), arch) for arch in map(normalise, shared.listed(given.arch)))
    archs = [normalise(name) for name in shared.listed(flags.values(given.flags, "gpu-architecture"))]
    if given.code:
        if len(archs) != 1 or not archs[0].startswith("compute_"):
            raise ConfigError("-code needs one -arch=compute_NN, as in -arch=compute_80 -code=sm_80,sm_86")
        yield from _pieces_of_gencode(f"arch={archs.pop()},code={','.join(given.code)}")
    for arch in archs:
        yield Piece(virtual(arch), arch)
        if given.wants_ptx_too:
            yield Piece(virtual(arch), virtual(arch))
        if given.wants_ptx_too and (portable := virtual(arch).rstrip("af")) != virtual(arch):
            yield Piece(portable, portable, arch)  # PTX for compute_90a runs on no later GPU
    for text in given.gencode:
        yield from _pieces_of_gencode(text)


def _needed(pieces: list[Piece], kinds: list[str], has_lto: bool) -> list[Piece]:
    """Drops the pieces that repeat another, or that add nothing to these kinds of output.

    PTX and LTO IR do not depend on the GPU that they are assembled for, and a cubin has no use for PTX.
    """
    if has_lto or set(kinds) <= {"ptx", "ltoir"}:
        return list({piece.arch: piece for piece in pieces}.values())
    assembled = {piece.arch for piece in pieces if piece.code.startswith("sm_") and kinds != ["fatbin"]}
    distinct = {piece[:2]: piece for piece in pieces}.values()
    return [piece for piece in distinct if piece.code.startswith("sm_") or piece.arch not in assembled]


def _lto(arch: str) -> str:
    """nvcc's name for the LTO IR of a virtual architecture."""
    return arch.replace("compute_", "lto_")


def _pieces_of_gencode(text: str) -> list[Piece]:
    """The pieces that the value of one -gencode asks for."""
    bare = re.sub(r"""[][\\"'\s]""", "", text)
    found = re.fullmatch(r"arch=(compute_\w+),code=([\w,]+)", re.sub(r"^(code=.*),(arch=\w+)$", r"\2,\1", bare))
    if not found:
        raise ConfigError(f"cannot read the -gencode {text!r}: write one like arch=compute_80,code=[sm_80,compute_80]")
    arch, codes = normalise(found[1]), found[2].split(",")
    for code in codes:
        if code not in (arch, _lto(arch)) and not re.fullmatch(r"sm_\d+[af]?", code):
            raise ConfigError(f"code={code} cannot be made for arch={arch}: write code={real(arch)} or code={arch}")
    return [Piece(arch, code) for code in codes]
