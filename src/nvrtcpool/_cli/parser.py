"""The argument parser of every subcommand: argparse, with the rules of GNU's getopt for splitting a command line.

By itself argparse guesses from a word's looks whether it is a flag, and each release of Python guesses differently. It
refuses `--options -lineinfo`, drops a value of `--`, and refuses a flag between two files. So `Parser` first sorts the
words into flags, values and operands. argparse then converts and stores them, checks for missing ones, and writes help.
"""

import argparse
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .terminal import BROKEN, note

# The prefix under which argparse gets each value and operand, so that none looks like a flag. No real argument has it.
_ESCAPE = "\0"
_HELP_FLAGS = "-h", "--help"


class Parser(argparse.ArgumentParser):
    """Declare the arguments with `operand`, `option` and `switch`, and then call `read`."""

    def __init__(self, prog: str, description: str) -> None:
        # argparse makes a formatter for each argument. Without a width, that imports shutil to measure the terminal.
        formatter = partial(_Formatter, width=78)
        super().__init__(prog, description=description, formatter_class=formatter, add_help=False)
        self.color = False  # Python 3.14 would colour a part of the help
        self.takes_value: dict[str, bool] = {}  # for each flag
        self._required: list[str] = []  # as the usage line shows them
        self._section = self.add_argument_group("options")
        self.switch(" ".join(_HELP_FLAGS), "Show this message and exit.", action="help")

    def operand(self, name: str, metavar: str, help: str, *, type: Callable[[str], Any] = Path, **how: Any) -> None:
        """Declares a positional argument. Here and below, `how` holds further keywords of `add_argument`."""
        self.add_argument(name, metavar=metavar, help=help, type=_unescaping(type), **how)
        self._required.append(f"{metavar}..." if how.get("nargs") else metavar)

    def option(
        self,
        flags: str,
        metavar: str,
        help: str,
        *,
        type: Callable[[str], Any] = str,
        repeated: bool = False,
        **how: Any,
    ) -> None:
        """Declares an option with a value, under flags such as "-j --jobs". A `repeated` option gives a list."""
        if repeated:
            how |= {"action": "append", "default": []}
        if how.get("required"):
            self._required.append(f"{flags.split()[-1]} {metavar}")
        self._section.add_argument(*flags.split(), metavar=metavar, help=help, type=_unescaping(type), **how)
        self.takes_value |= dict.fromkeys(flags.split(), True)

    def switch(self, flags: str, help: str, **how: Any) -> None:
        """Declares an option without a value. Unless `how` names another action, it gives True or False."""
        how.setdefault("action", "store_true")
        action = self._section.add_argument(*flags.split(), help=help, **how)
        self.takes_value |= dict.fromkeys(action.option_strings, False)

    def begin_section(self, title: str) -> None:
        """Lists the options that are declared from now on under a heading of their own."""
        self._section = self.add_argument_group(title)

    def read(self, words: Sequence[str], *, options_first: bool = False) -> argparse.Namespace:
        """Parses a command line. It exits after --help, and with a message after bad usage.

        Options and operands may be mixed up to a `--`. `options_first` is for operands that are another command line:
        the first operand then ends the options too, and neither `--` nor a flag is taken for a forgotten value.
        """
        self.usage = self.usage or " ".join(["%(prog)s", *self._required, "[options]"])
        options: list[str] = []
        operands: list[str] = []
        rest = deque(words)
        while rest and not (options_first and operands) and (word := rest.popleft()) != "--":
            if word.startswith("-") and word != "-":
                options += self._take_option(word, rest, refused=("--", *self.takes_value) if options_first else ())
            else:
                operands.append(word)
        if any(flag in options for flag in _HELP_FLAGS):  # even beside a bad value
            options = ["--help"]
        return self.parse_args([*options, *(_ESCAPE + operand for operand in (*operands, *rest))])

    def _take_option(self, word: str, rest: deque[str], refused: Sequence[str]) -> list[str]:
        """The flag that begins `word`, and its escaped value if it takes one.

        A value that is not part of `word` is taken from `rest`, unless the next word there is among the `refused`.
        """
        flag, equals, value = word.partition("=")
        if flag not in self.takes_value:
            letter, attached = word[:2], word[2:]
            if self.takes_value.get(letter):  # as in -j2
                return [letter, _ESCAPE + attached]
            if letter in self.takes_value and f"-{attached[0]}" in self.takes_value:  # as in -vj2
                rest.appendleft(f"-{attached}")
                return [letter]
            self.error(f"no such option: {flag}{did_you_mean(flag, self.takes_value)}")
        if not self.takes_value[flag]:
            if equals:
                self.error(f"{flag} takes no value")
            return [flag]
        if not equals and (not rest or rest[0] in refused):
            self.error(f"{flag} needs a value")
        return [flag, _ESCAPE + (value if equals else rest.popleft())]

    def error(self, message: str) -> NoReturn:
        """Reports bad usage, and exits."""
        note(f"{self.format_usage()}Try '{self.prog} --help' for help.\n")
        note(f"{self.prog}: error: {message.replace(_ESCAPE, '')}")
        sys.exit(BROKEN)

    def format_help(self) -> str:
        """The help, at the terminal's width."""
        self.formatter_class = partial(_Formatter, max_help_position=26)
        return super().format_help()


class _Formatter(argparse.HelpFormatter):
    """Writes the help. It lists an option as "-j, --jobs N", and breaks no flag in a paragraph at its hyphen."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        import textwrap

        return textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if action.option_strings and action.metavar:
            return f"{', '.join(action.option_strings)} {action.metavar}"
        return super()._format_action_invocation(action)


def number(kind: type[int] | type[float], least: int | None = None) -> Callable[[str], float]:
    """The `type` of an option whose value is a number, perhaps with a lower bound."""

    def convert(text: str) -> float:
        with suppress(ValueError):
            value = kind(text)
            if least is None or value >= least:
                return value
        wanted = "a whole number" if kind is int else "a number"
        bound = "" if least is None else f" of at least {least}"
        raise argparse.ArgumentTypeError(f"must be {wanted}{bound}, not {text!r}")

    return convert


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to add to an error, with the known names that `word` abbreviates or resembles. It may be empty."""
    from difflib import get_close_matches

    names, typed = {name.lstrip("-"): name for name in known}, word.lstrip("-")
    close = [name for name in names if len(typed) > 1 and name.startswith(typed)] or get_close_matches(typed, names, 1)
    return f". Did you mean {' or '.join(names[name] for name in close)}?" if close else ""


def _unescaping(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """`convert`, for a value that has the prefix `_ESCAPE`."""
    return lambda text: convert(text.removeprefix(_ESCAPE))
