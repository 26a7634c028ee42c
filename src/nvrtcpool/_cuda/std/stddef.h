#pragma once
#include <cuda/std/cstddef>
#ifndef NULL
#define NULL nullptr
#endif
// libcu++'s is no constant expression. __INTADDR__ is the front end's own way to make it one.
#undef offsetof
#define offsetof(type, member) ((::size_t)__INTADDR__(&((type *)0)->member))
