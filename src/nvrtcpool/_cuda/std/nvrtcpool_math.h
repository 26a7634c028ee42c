// The math functions of the namespace std, which call those that NVRTC declares by itself.
//
// libcu++ has its own sqrt(float), and after `using namespace std` a call could not choose between that and NVRTC's.
// These are templates, which lose such a tie. Nor do they hide libcu++'s, as they would in std itself.
// They are overloaded as a host's are: for floats, for doubles, and for any mix of built-in numbers. So they take from
// a source's own function only the calls that a host's would take.
// They stay out of the global namespace, where they would turn fmax(x, 0) from float to double.
// Our own names are reserved ones, because a source may have any other name as a macro.
#pragma once
#include "limits"
#include "nvrtcpool_abs.h"
#if __has_include(<cuda/std/__type_traits/common_type.h>)  // the whole of <type_traits> may not bear a macro named T
#include <cuda/std/__type_traits/common_type.h>
#include <cuda/std/__type_traits/enable_if.h>
#include <cuda/std/__type_traits/is_arithmetic.h>
#include <cuda/std/__type_traits/is_class.h>
#include <cuda/std/__type_traits/is_convertible.h>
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

// A __half would convert to a float, but libcu++ computes it in 16 bits. No result may depend on which of the two is
// included, so it counts as a number here, only to be refused.
template <class _Tp> using __is_16_bits = integral_constant<bool, is_class<_Tp>::value && sizeof(_Tp) == 2>;
template <class _Rp, class _Tp> __device__ constexpr _Rp __as(_Tp __x) {
  static_assert(!__is_16_bits<_Tp>::value, "for math on 16-bit floats, also include <cuda/std/cmath>");
  return _Rp(__x);
}

// The type in which numbers are computed: float if all are floats, and else double.
template <class _Tp> using __real = typename enable_if<
    is_arithmetic<_Tp>::value || (__is_16_bits<_Tp>::value && is_convertible<_Tp, float>::value),
    typename conditional<is_same<_Tp, float>::value || is_class<_Tp>::value, float, double>::type>::type;
template <class... _All> using __computed = typename common_type<__real<_All>...>::type;
}  // namespace __nvrtcpool

// The shapes of functions. Each gives its parameters, and the arguments with which to pass them on as the type _Rp.
#define _NVRTCPOOL_AS ::__nvrtcpool::__as
#define _NVRTCPOOL_X(_Tp, _Up, _Vp) _Tp __x
#define _NVRTCPOOL_X_AS(_Rp) _NVRTCPOOL_AS<_Rp>(__x)
#define _NVRTCPOOL_XY(_Tp, _Up, _Vp) _Tp __x, _Up __y
#define _NVRTCPOOL_XY_AS(_Rp) _NVRTCPOOL_AS<_Rp>(__x), _NVRTCPOOL_AS<_Rp>(__y)
#define _NVRTCPOOL_XYZ(_Tp, _Up, _Vp) _Tp __x, _Up __y, _Vp __z
#define _NVRTCPOOL_XYZ_AS(_Rp) _NVRTCPOOL_XY_AS(_Rp), _NVRTCPOOL_AS<_Rp>(__z)
#define _NVRTCPOOL_X_INT(_Tp, _Up, _Vp) _Tp __x, int __n
#define _NVRTCPOOL_X_INT_AS(_Rp) _NVRTCPOOL_X_AS(_Rp), __n
#define _NVRTCPOOL_X_LONG(_Tp, _Up, _Vp) _Tp __x, long __n
#define _NVRTCPOOL_X_LONG_AS(_Rp) _NVRTCPOOL_X_AS(_Rp), __n
#define _NVRTCPOOL_X_OUT(_Tp, _Up, _Vp) _Tp __x, int *__out
#define _NVRTCPOOL_X_OUT_AS(_Rp) _NVRTCPOOL_X_AS(_Rp), __out
#define _NVRTCPOOL_XY_OUT(_Tp, _Up, _Vp) _Tp __x, _Up __y, int *__out
#define _NVRTCPOOL_XY_OUT_AS(_Rp) _NVRTCPOOL_XY_AS(_Rp), __out

// The overload for any mix of numbers. Its empty pack makes it lose a tie with another template too.
#define _NVRTCPOOL_FOR_NUMBERS(_Specifiers, _Name, _Shape, _Callee)                                                   \
  namespace __nvrtcpool_math {                                                                                        \
  template <class _Tp, class _Up = _Tp, class _Vp = _Tp, class... _None,                                              \
            class = typename ::cuda::std::enable_if<sizeof...(_None) == 0>::type,                                     \
            class _Rp = ::__nvrtcpool::__computed<_Tp, _Up, _Vp>>                                                     \
  _Specifiers auto _Name(_Shape(_Tp, _Up, _Vp), _None...) noexcept -> decltype(_Callee(_Shape##_AS(_Rp))) {           \
    return _Callee(_Shape##_AS(_Rp));                                                                                 \
  }                                                                                                                   \
  }
#define _NVRTCPOOL_FOR(_Rp, _Specifiers, _Name, _Shape, _Callee)                                                      \
  namespace __nvrtcpool_math {                                                                                        \
  template <int = 0> _Specifiers auto _Name(_Shape(_Rp, _Rp, _Rp)) noexcept -> decltype(_Callee(_Shape##_AS(_Rp))) {  \
    return _Callee(_Shape##_AS(_Rp));                                                                                 \
  }                                                                                                                   \
  }
#define _NVRTCPOOL_FOR_ALL(...)                                                                                       \
  _NVRTCPOOL_FOR(float, __VA_ARGS__) _NVRTCPOOL_FOR(double, __VA_ARGS__) _NVRTCPOOL_FOR_NUMBERS(__VA_ARGS__)

// A function of NVRTC's, and its twin for floats, such as sqrtf.
#define _NVRTCPOOL(_Name, _Shape)                                                                                     \
  _NVRTCPOOL_FOR_ALL(__device__, _Name, _NVRTCPOOL_##_Shape, ::_Name) namespace std { using ::_Name##f; }
_NVRTCPOOL(sqrt, X) _NVRTCPOOL(cbrt, X) _NVRTCPOOL(exp, X) _NVRTCPOOL(exp2, X) _NVRTCPOOL(expm1, X) _NVRTCPOOL(log, X)
_NVRTCPOOL(log2, X) _NVRTCPOOL(log10, X) _NVRTCPOOL(log1p, X) _NVRTCPOOL(logb, X) _NVRTCPOOL(ilogb, X)
_NVRTCPOOL(sin, X) _NVRTCPOOL(cos, X) _NVRTCPOOL(tan, X) _NVRTCPOOL(asin, X) _NVRTCPOOL(acos, X) _NVRTCPOOL(atan, X)
_NVRTCPOOL(sinh, X) _NVRTCPOOL(cosh, X) _NVRTCPOOL(tanh, X) _NVRTCPOOL(asinh, X) _NVRTCPOOL(acosh, X)
_NVRTCPOOL(atanh, X) _NVRTCPOOL(erf, X) _NVRTCPOOL(erfc, X) _NVRTCPOOL(tgamma, X) _NVRTCPOOL(lgamma, X)
_NVRTCPOOL(floor, X) _NVRTCPOOL(ceil, X) _NVRTCPOOL(trunc, X) _NVRTCPOOL(round, X) _NVRTCPOOL(lround, X)
_NVRTCPOOL(llround, X) _NVRTCPOOL(rint, X) _NVRTCPOOL(lrint, X) _NVRTCPOOL(llrint, X) _NVRTCPOOL(nearbyint, X)
_NVRTCPOOL(hypot, XY) _NVRTCPOOL(pow, XY) _NVRTCPOOL(atan2, XY) _NVRTCPOOL(fdim, XY) _NVRTCPOOL(fmod, XY)
_NVRTCPOOL(remainder, XY) _NVRTCPOOL(nextafter, XY) _NVRTCPOOL(fma, XYZ)
_NVRTCPOOL(ldexp, X_INT) _NVRTCPOOL(scalbn, X_INT) _NVRTCPOOL(scalbln, X_LONG)
_NVRTCPOOL(frexp, X_OUT) _NVRTCPOOL(remquo, XY_OUT)
namespace __nvrtcpool_math {
template <int = 0> __device__ float modf(float __x, float *__whole) noexcept { return ::modf(__x, __whole); }
template <int = 0> __device__ double modf(double __x, double *__whole) noexcept { return ::modf(__x, __whole); }
}
namespace std {
using ::copysignf; using ::fabsf; using ::fmaxf; using ::fminf; using ::modff; using ::nan; using ::nanf;
}

// Those that can be constant expressions. The result is given in terms of the arguments as floats or as doubles.
// Those that NVRTC lacks are only for numbers, since an overload for floats would win over a source's own template.
#define _NVRTCPOOL_CONSTANT(_Overloads, _Result, _Name, _Shape, _Value)                                               \
  namespace __nvrtcpool {                                                                                             \
  template <class _Rp>                                                                                                \
  __device__ constexpr _Result __##_Name##_of(_NVRTCPOOL_##_Shape(_Rp, _Rp, _Rp)) { return _Value; }                  \
  }                                                                                                                   \
  _NVRTCPOOL_##_Overloads(__device__ constexpr, _Name, _NVRTCPOOL_##_Shape, ::__nvrtcpool::__##_Name##_of)

_NVRTCPOOL_CONSTANT(FOR_ALL, _Rp, fabs, X, __abs_of(__x))
_NVRTCPOOL_CONSTANT(FOR_ALL, bool, signbit, X, _NVRTCPOOL_EITHER(_NVRTCPOOL_SIGNBIT(__x), bool(::signbit(__x))))
_NVRTCPOOL_CONSTANT(FOR_ALL, bool, isnan, X, __x != __x)
_NVRTCPOOL_CONSTANT(FOR_ALL, bool, isinf, X, __fabs_of(__x) > numeric_limits<_Rp>::max())
_NVRTCPOOL_CONSTANT(FOR_ALL, bool, isfinite, X, __fabs_of(__x) <= numeric_limits<_Rp>::max())
_NVRTCPOOL_CONSTANT(FOR_ALL, _Rp, fmax, XY, _NVRTCPOOL_EITHER(__x < __y || __x != __x ? __y : __x, ::fmax(__x, __y)))
_NVRTCPOOL_CONSTANT(FOR_ALL, _Rp, fmin, XY, _NVRTCPOOL_EITHER(__x > __y || __x != __x ? __y : __x, ::fmin(__x, __y)))
_NVRTCPOOL_CONSTANT(FOR_ALL, _Rp, copysign, XY,
                    _NVRTCPOOL_EITHER(__signbit_of(__x) == __signbit_of(__y) ? __x : -__x, ::copysign(__x, __y)))
_NVRTCPOOL_CONSTANT(FOR_NUMBERS, bool, isnormal, X, __isfinite_of(__x) && __fabs_of(__x) >= numeric_limits<_Rp>::min())
_NVRTCPOOL_CONSTANT(FOR_NUMBERS, int, fpclassify, X, __x != __x ? FP_NAN : __isinf_of(__x) ? FP_INFINITE
                    : __isnormal_of(__x) ? FP_NORMAL : __x == 0 ? FP_ZERO : FP_SUBNORMAL)
_NVRTCPOOL_CONSTANT(FOR_NUMBERS, bool, isless, XY, __x < __y)
_NVRTCPOOL_CONSTANT(FOR_NUMBERS, bool, islessequal, XY, __x <= __y)
_NVRTCPOOL_CONSTANT(FOR_NUMBERS, bool, isgreater, XY, __x > __y)
_NVRTCPOOL_CONSTANT(FOR_NUMBERS, bool, isgreaterequal, XY, __x >= __y)
_NVRTCPOOL_CONSTANT(FOR_NUMBERS, bool, islessgreater, XY, __x < __y || __x > __y)
_NVRTCPOOL_CONSTANT(FOR_NUMBERS, bool, isunordered, XY, __x != __x || __y != __y)

namespace __nvrtcpool {
template <class _Rp> __device__ _Rp __hypot_of(_Rp __x, _Rp __y, _Rp __z) {
  return sizeof(_Rp) == sizeof(float) ? ::norm3df(__x, __y, __z) : ::norm3d(__x, __y, __z);
}
}  // namespace __nvrtcpool
_NVRTCPOOL_FOR_NUMBERS(__device__, hypot, _NVRTCPOOL_XYZ, ::__nvrtcpool::__hypot_of)
