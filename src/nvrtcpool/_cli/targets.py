"""`nvrtcpool targets`."""

from collections.abc import Sequence

from .. import Target
from .._cuda.hardware import MULTIPROCESSORS
from .parser import Parser
from .terminal import show_table


def targets(parser: Parser, words: Sequence[str]) -> int:
    """Prints a table of each architecture's limits."""
    parser.read(words)
    rows = []
    for number, sm in MULTIPROCESSORS.items():
        target = Target.of(number)
        rows.append(
            (
                " ".join(f"sm_{number}{suffix}" for suffix in ("", *sm.suffixes)),
                target.generation,
                f"{target.shared_max >> 10} / {target.shared_max_optin >> 10}",
                sm.threads,
                sm.blocks,
                target.upcast_max,
                " ".join(dict.fromkeys(core.input_type for core in target.tensor_cores)) or None,
            )
        )
    columns = "architecture", "generation", "shared KiB (opt-in)", "threads/SM", "blocks/SM", "vector floats"
    show_table([*columns, "tensor cores"], rows)
    return 0
