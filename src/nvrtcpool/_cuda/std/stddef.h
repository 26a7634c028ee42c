#pragma once
#include <cuda/std/cstddef>
#ifndef NULL
#define NULL nullptr
#endif
#undef offsetof  // libcu++'s is no constant expression
#if __has_builtin(__builtin_offsetof)
#define offsetof(_Type, _Member) __builtin_offsetof(_Type, _Member)
#else  // the front end's own way
#define offsetof(_Type, _Member) ((::size_t)__INTADDR__(&((_Type *)0)->_Member))
#endif
