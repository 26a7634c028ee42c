// The math functions of the namespace std, which call those that NVRTC declares by itself.
//
// libcu++ has its own sqrt(float), and after `using namespace std` a call could not choose between that and NVRTC's.
// These are variadic templates, which lose every tie. Nor do they hide libcu++'s, as they would in std itself.
// They stay out of the global namespace, where they would turn fmax(x, 0) from float to double.
// Our own names are reserved ones, because a source may have any other name as a macro.
#pragma once
#include "limits"
#include "nvrtcpool_abs.h"
#if __has_include(<cuda/std/__type_traits/common_type.h>)  // the whole of <type_traits> may not bear a macro named T
#include <cuda/std/__type_traits/common_type.h>
#include <cuda/std/__type_traits/is_class.h>
#include <cuda/std/__type_traits/is_enum.h>
#include <cuda/std/__type_traits/is_integral.h>
#else
#include <cuda/std/type_traits>
#endif

#ifndef FP_NAN  // as in libcu++
#define FP_NAN 0
#define FP_INFINITE 1
#define FP_ZERO 2
#define FP_SUBNORMAL 3
#define FP_NORMAL 4
#endif
#ifndef FP_ILOGB0
#define FP_ILOGB0 (-INT_MAX - 1)
#endif
#ifndef FP_ILOGBNAN
#define FP_ILOGBNAN (-INT_MAX - 1)
#endif

namespace __nvrtcpool {
using namespace ::cuda::std;

// Float if every argument is or converts to a float, and else double. There is none for a complex number.
template <class _Tp> using __number = typename conditional<
    is_integral<_Tp>::value || is_enum<_Tp>::value || is_same<_Tp, long double>::value, double, _Tp>::type;
template <class... _All>
using __computed = typename common_type<decltype(::fabs(::cuda::std::declval<__number<_All>>()))...>::type;

// A __half would convert too, but libcu++ computes it in 16 bits. No result may depend on which of the two is included.
template <class _Rp, class _Tp> __device__ constexpr _Rp __as(_Tp __x) {
  static_assert(!is_class<_Tp>::value || sizeof(_Tp) != 2, "for math on 16-bit floats, also include <cuda/std/cmath>");
  return _Rp(__x);
}
}  // namespace __nvrtcpool
#define _NVRTCPOOL_AS(__x) ::__nvrtcpool::__as<_Rp>(__x)

// A function and its twin for floats, such as sqrtf. _NVRTCPOOL_OF_ONE converts only the first argument.
#define _NVRTCPOOL_DEFINE(_Name, _Computed, _Arguments)                                                               \
  namespace __nvrtcpool_math {                                                                                        \
  template <class _Tp, class... _Up, class _Rp = ::__nvrtcpool::_Computed>                                            \
  __device__ auto _Name(_Tp __x, _Up... __y) noexcept -> decltype(::_Name _Arguments) { return ::_Name _Arguments; }  \
  }                                                                                                                   \
  namespace std { using ::_Name##f; }
#define _NVRTCPOOL_OF_ALL __computed<_Tp, _Up...>
#define _NVRTCPOOL(_Name) _NVRTCPOOL_DEFINE(_Name, _NVRTCPOOL_OF_ALL, (_NVRTCPOOL_AS(__x), _NVRTCPOOL_AS(__y)...))
#define _NVRTCPOOL_OF_ONE(_Name) _NVRTCPOOL_DEFINE(_Name, __computed<_Tp>, (_NVRTCPOOL_AS(__x), __y...))

_NVRTCPOOL(sqrt) _NVRTCPOOL(cbrt) _NVRTCPOOL(hypot) _NVRTCPOOL(pow) _NVRTCPOOL(exp) _NVRTCPOOL(exp2) _NVRTCPOOL(expm1)
_NVRTCPOOL(log) _NVRTCPOOL(log2) _NVRTCPOOL(log10) _NVRTCPOOL(log1p) _NVRTCPOOL(logb) _NVRTCPOOL(ilogb) _NVRTCPOOL(sin)
_NVRTCPOOL(cos) _NVRTCPOOL(tan) _NVRTCPOOL(asin) _NVRTCPOOL(acos) _NVRTCPOOL(atan) _NVRTCPOOL(atan2) _NVRTCPOOL(sinh)
_NVRTCPOOL(cosh) _NVRTCPOOL(tanh) _NVRTCPOOL(asinh) _NVRTCPOOL(acosh) _NVRTCPOOL(atanh) _NVRTCPOOL(erf)
_NVRTCPOOL(erfc) _NVRTCPOOL(tgamma) _NVRTCPOOL(lgamma) _NVRTCPOOL(floor) _NVRTCPOOL(ceil) _NVRTCPOOL(trunc)
_NVRTCPOOL(round) _NVRTCPOOL(lround) _NVRTCPOOL(llround) _NVRTCPOOL(rint) _NVRTCPOOL(lrint) _NVRTCPOOL(llrint)
_NVRTCPOOL(nearbyint) _NVRTCPOOL(fdim) _NVRTCPOOL(fma) _NVRTCPOOL(fmod) _NVRTCPOOL(remainder) _NVRTCPOOL(nextafter)
_NVRTCPOOL_OF_ONE(ldexp) _NVRTCPOOL_OF_ONE(scalbn) _NVRTCPOOL_OF_ONE(scalbln)
_NVRTCPOOL_OF_ONE(frexp) _NVRTCPOOL_OF_ONE(modf) _NVRTCPOOL_OF_ONE(remquo)
namespace std { using ::copysignf; using ::fabsf; using ::fmaxf; using ::fminf; using ::nan; using ::nanf; }

// Those that can be constant expressions. The result is given in terms of the arguments as floats or as doubles.
#define _NVRTCPOOL_UNARY(_Result, _Name, _Value)                                                                      \
  namespace __nvrtcpool {                                                                                             \
  template <class _Rp> __device__ constexpr _Result __##_Name##_of(_Rp __x) { return _Value; }                        \
  }                                                                                                                   \
  namespace __nvrtcpool_math {                                                                                        \
  template <class _Tp, class... _None, class _Rp = ::__nvrtcpool::__computed<_Tp>>                                    \
  __device__ constexpr _Result _Name(_Tp __x, _None...) noexcept {                                                    \
    return ::__nvrtcpool::__##_Name##_of(_NVRTCPOOL_AS(__x));                                                         \
  }                                                                                                                   \
  }
#define _NVRTCPOOL_BINARY(_Result, _Name, _Value)                                                                     \
  namespace __nvrtcpool {                                                                                             \
  template <class _Rp> __device__ constexpr _Result __##_Name##_of(_Rp __x, _Rp __y) { return _Value; }               \
  }                                                                                                                   \
  namespace __nvrtcpool_math {                                                                                        \
  template <class _Tp, class _Up, class... _None, class _Rp = ::__nvrtcpool::__computed<_Tp, _Up>>                    \
  __device__ constexpr _Result _Name(_Tp __x, _Up __y, _None...) noexcept {                                           \
    return ::__nvrtcpool::__##_Name##_of(_NVRTCPOOL_AS(__x), _NVRTCPOOL_AS(__y));                                     \
  }                                                                                                                   \
  }

_NVRTCPOOL_UNARY(_Rp, fabs, ::__nvrtcpool_math::abs(__x))
_NVRTCPOOL_UNARY(bool, signbit, _NVRTCPOOL_EITHER(_NVRTCPOOL_SIGNBIT(__x), bool(::signbit(__x))))
_NVRTCPOOL_UNARY(bool, isnan, __x != __x)
_NVRTCPOOL_UNARY(bool, isinf, __fabs_of(__x) > numeric_limits<_Rp>::max())
_NVRTCPOOL_UNARY(bool, isfinite, __fabs_of(__x) <= numeric_limits<_Rp>::max())
_NVRTCPOOL_UNARY(bool, isnormal, __isfinite_of(__x) && __fabs_of(__x) >= numeric_limits<_Rp>::min())
_NVRTCPOOL_UNARY(int, fpclassify, __x != __x ? FP_NAN : __isinf_of(__x) ? FP_INFINITE
                                  : __isnormal_of(__x) ? FP_NORMAL : __x == 0 ? FP_ZERO : FP_SUBNORMAL)
_NVRTCPOOL_BINARY(_Rp, fmax, _NVRTCPOOL_EITHER(__x < __y || __x != __x ? __y : __x, ::fmax(__x, __y)))
_NVRTCPOOL_BINARY(_Rp, fmin, _NVRTCPOOL_EITHER(__x > __y || __x != __x ? __y : __x, ::fmin(__x, __y)))
_NVRTCPOOL_BINARY(_Rp, copysign, _NVRTCPOOL_EITHER(__signbit_of(__x) == __signbit_of(__y) ? __x : -__x,
                                                   ::copysign(__x, __y)))
_NVRTCPOOL_BINARY(bool, isless, __x < __y)
_NVRTCPOOL_BINARY(bool, islessequal, __x <= __y)
_NVRTCPOOL_BINARY(bool, isgreater, __x > __y)
_NVRTCPOOL_BINARY(bool, isgreaterequal, __x >= __y)
_NVRTCPOOL_BINARY(bool, islessgreater, __x < __y || __x > __y)
_NVRTCPOOL_BINARY(bool, isunordered, __x != __x || __y != __y)

namespace __nvrtcpool_math {
template <class _Tp, class _Up, class _Vp, class... _None, class _Rp = ::__nvrtcpool::__computed<_Tp, _Up, _Vp>>
__device__ _Rp hypot(_Tp __x, _Up __y, _Vp __z, _None...) noexcept {
  return sizeof(_Rp) == sizeof(float) ? ::norm3df(__x, __y, __z) : ::norm3d(__x, __y, __z);
}
}  // namespace __nvrtcpool_math
