// std::abs. It is made in the way that nvrtcpool_math.h explains.
#pragma once
#include "nvrtcpool_std.h"

// NVRTC's functions are no constant expressions, so a constant is worked out in another way.
#if __has_builtin(__builtin_is_constant_evaluated) && __has_builtin(__builtin_bit_cast)
#define _NVRTCPOOL_EITHER(_Constant, _Otherwise) (__builtin_is_constant_evaluated() ? (_Constant) : (_Otherwise))
#define _NVRTCPOOL_SIGNBIT(__x) (__builtin_bit_cast(long long, double(__x)) < 0)
#else
#define _NVRTCPOOL_EITHER(_Constant, _Otherwise) (_Otherwise)
#endif

namespace __nvrtcpool {
template <class _Tp> __device__ constexpr _Tp __abs_of(_Tp __x) {
  return _NVRTCPOOL_EITHER(_NVRTCPOOL_SIGNBIT(__x) ? -__x : __x, ::abs(__x));
}
}  // namespace __nvrtcpool

#define _NVRTCPOOL_ABS(_Tp)                                                                                           \
  namespace __nvrtcpool_math {                                                                                        \
  template <int = 0> __device__ constexpr _Tp abs(_Tp __x) noexcept { return ::__nvrtcpool::__abs_of(__x); }          \
  }
_NVRTCPOOL_ABS(int) _NVRTCPOOL_ABS(long) _NVRTCPOOL_ABS(long long) _NVRTCPOOL_ABS(float) _NVRTCPOOL_ABS(double)

namespace std {
using namespace ::__nvrtcpool_math;
using ::labs;
using ::llabs;
}
