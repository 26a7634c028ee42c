"""Links the LTO IR on standard input with nvJitLink alone, and writes the cubin. Arguments: the library, then flags."""

import ctypes
import sys

LTO_IR = 3

linker, flags, code = ctypes.CDLL(sys.argv[1]), [*map(str.encode, sys.argv[2:])], sys.stdin.buffer.read()
handle, size = ctypes.c_void_p(), ctypes.c_size_t(len(code))
assert not linker.nvJitLinkCreate(ctypes.byref(handle), len(flags), (ctypes.c_char_p * len(flags))(*flags))
assert not linker.nvJitLinkAddData(handle, LTO_IR, code, size, b"input0")
assert not linker.nvJitLinkComplete(handle)
assert not linker.nvJitLinkGetLinkedCubinSize(handle, ctypes.byref(size))
cubin = ctypes.create_string_buffer(size.value)
assert not linker.nvJitLinkGetLinkedCubin(handle, cubin)
sys.stdout.buffer.write(cubin.raw)
