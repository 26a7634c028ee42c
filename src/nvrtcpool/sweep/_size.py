"""A block's shape or an amount of shared memory, which may depend on what the compiler has worked out."""

import struct

from .. import Binary, ConfigError
from ._expression import Config, Expression

_LAYOUTS = {1: "<B", 2: "<H", 4: "<I", 8: "<Q", 12: "<3I"}  # by size: an integer, or a dim3
_NO_SIZE = 1 << 29  # a cubin has no types, but a float, a negative number or a pair reads as more than this


class Size(Expression):
    """A name that is neither a parameter nor a macro is a `__constant__` variable of the binary."""

    takes_other_names = True

    def of(self, config: Config, binary: Binary) -> tuple[int, ...]:
        value = self(config, {name: self._constant(name, binary) for name in self.other_names})
        sizes = value if isinstance(value, tuple) and value else (value,)
        if not all(isinstance(size, (int, float)) and size % 1 == 0 for size in sizes):
            raise ConfigError(f"{self.what} came to {value!r}, which is not a whole number")
        return tuple(map(int, sizes))

    def _constant(self, name: str, binary: Binary) -> int | tuple[int, ...]:
        try:
            data = binary.constants[name]
        except KeyError as error:
            raise ConfigError(f"{self.unknown(name)}, and {error.args[0]}") from None
        numbers: tuple[int, ...] = struct.unpack(_LAYOUTS[len(data)], data) if len(data) in _LAYOUTS else ()
        if not numbers or max(numbers) >= _NO_SIZE:
            raise ConfigError(
                f"{self.what} uses {name}, which has {len(data)} bytes that are no size: "
                "make it an integer that is not negative, or a dim3"
            )
        return numbers if len(numbers) > 1 else numbers[0]
