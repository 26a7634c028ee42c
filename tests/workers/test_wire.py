import itertools
import random
from contextlib import suppress

import pytest

from nvrtcpool_worker.common import flags, wire


def messages(chance):
    def blob():
        return chance.randbytes(chance.choice((0, 1, 300, 70_000)))

    kinds = (
        lambda: wire.Compile(blob(), "caf\udce9.cu", {"a.h": blob()}, ("k<1>",), ("-G",), (), "/", True, False, 5),
        lambda: wire.Result(None, "log", {"cubin": blob()}, {}, 0.5, (("a.h", b"d", (1, 2)),)),
        lambda: wire.Declined(wire.Reason("code", "why"), ("A", "B")),
        wire.Started,
    )
    return [chance.choice(kinds)() for _ in range(chance.randrange(1, 6))]


@pytest.mark.parametrize("seed", range(30))
def test_messages_survive_any_cutting(seed):
    chance, decoder = random.Random(seed), wire.Decoder()
    sent = messages(chance)
    stream = b"".join(map(wire.encode, sent))
    cuts = sorted(
        [0, len(stream), *(chance.randrange(min(len(stream), chance.choice((20, 10**6)))) for _ in range(30))]
    )
    received = [message for start, end in itertools.pairwise(cuts) for message in decoder.feed(stream[start:end])]
    assert received == sent and list(map(type, received)) == list(map(type, sent))
    assert not decoder.mid_frame


@pytest.mark.parametrize("seed", range(60))
def test_a_flipped_bit_or_a_cut_never_gives_a_message(seed):
    chance, decoder = random.Random(seed), wire.Decoder()
    frame = bytearray(wire.encode(messages(chance)[0]))
    place = chance.randrange(chance.choice((12, len(frame))))
    assert wire.Decoder().feed(frame[:place]) == []
    frame[place] ^= 1 << chance.randrange(8)
    with suppress(wire.FrameError):
        assert decoder.feed(frame) == [] and decoder.mid_frame


def test_an_oversized_frame_is_refused_from_its_header():
    with pytest.raises(wire.FrameError, match="over the limit"):
        wire.Decoder().feed(b"NVRP" + (wire.MAX_PAYLOAD + 1).to_bytes(4, "little") + bytes(4))


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        (["-DA=1 -DB=2"], "define-macro", "A=1 -DB=2"),
        (["-D", "A=-1"], "define-macro", "A=-1"),
        (["-I a"], "include-path", "a"),
        (["-I=a"], "include-path", "a"),
        (["--include-path", "a"], "include-path", "a"),
        ([" -G"], "device-debug", ""),
        (["-Ofc", "max"], "Ofast-compile", "max"),
        (["-Xptxas", "-O1"], "ptxas:opt-level", "1"),
        (["--ptxas-options=-Ofc=max"], "ptxas:Ofast-compile", "max"),
        (["-Xptxas=--opt-level", "-Xptxas=2"], "ptxas:opt-level", "2"),
    ],
)
def test_flags_are_read_in_every_spelling_and_kept_as_written(words, name, value):
    assert flags.parse(words) == [(name, value, tuple(words))]
