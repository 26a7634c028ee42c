#pragma once
// NVRTC declares memcpy and memset by itself.
#include "stddef.h"
#if __has_include(<cuda/std/cstring>)
#include <cuda/std/cstring>
#endif
