// The math functions of the namespace std, which call those that NVRTC declares by itself.
//
// libcu++ has its own sqrt(float), and after `using namespace std` a call could not choose between that and NVRTC's.
// These are variadic templates, which lose every tie. Nor do they hide libcu++'s, as they would in std itself.
#pragma once
#include "limits"
#include "type_traits"

#ifndef FP_NAN  // as in libcu++
#define FP_NAN 0
#define FP_INFINITE 1
#define FP_ZERO 2
#define FP_SUBNORMAL 3
#define FP_NORMAL 4
#endif

namespace nvrtcpool_detail {
using namespace ::cuda::std;

// The type in which arguments are computed: float if all are floats, and double for any other numbers.
template <class... T>
using real = typename common_type<typename enable_if<
    is_arithmetic<T>::value, typename conditional<is_same<T, float>::value, float, double>::type>::type...>::type;
template <class T> using floating = typename enable_if<is_floating_point<T>::value, real<T>>::type;
template <class T, class Promoted = decltype(+T())>
using signed_integer = typename enable_if<is_integral<T>::value && is_signed<Promoted>::value, Promoted>::type;

template <class T> __device__ int fpclassify(T x) {
  if (::isnan(x) || ::isinf(x)) return ::isnan(x) ? FP_NAN : FP_INFINITE;
  return x == 0 ? FP_ZERO : ::fabs(x) < numeric_limits<T>::min() ? FP_SUBNORMAL : FP_NORMAL;
}
template <class T> __device__ T hypot(T x, T y) { return ::hypot(x, y); }
template <class T> __device__ T hypot(T x, T y, T z) { return sizeof(T) == 4 ? ::norm3df(x, y, z) : ::norm3d(x, y, z); }
}  // namespace nvrtcpool_detail

namespace nvrtcpool_math {

#define NVRTCPOOL(name, ...) \
  template <class T, class... U> __device__ auto name(T x, U... y) -> decltype(__VA_ARGS__) { return __VA_ARGS__; }
#define NVRTCPOOL_REALS nvrtcpool_detail::real<T, U...>(x), nvrtcpool_detail::real<T, U...>(y)...
#define NVRTCPOOL_SAME(name) NVRTCPOOL(name, ::name(x, y...))
#define NVRTCPOOL_ALL(name) NVRTCPOOL(name, ::name(NVRTCPOOL_REALS)) NVRTCPOOL_SAME(name##f)
#define NVRTCPOOL_FIRST(name) NVRTCPOOL(name, ::name(nvrtcpool_detail::real<T>(x), y...)) NVRTCPOOL_SAME(name##f)
#define NVRTCPOOL_TEST(name) NVRTCPOOL(name, bool(::name(NVRTCPOOL_REALS)))
#define NVRTCPOOL_RELATION(name, ...) \
  template <class T, class U, class... None> \
  __device__ auto name(T x, U y, None...) -> decltype(nvrtcpool_detail::real<T, U>() < 0) { return __VA_ARGS__; }

NVRTCPOOL_ALL(sqrt) NVRTCPOOL_ALL(cbrt) NVRTCPOOL_ALL(pow) NVRTCPOOL_ALL(exp) NVRTCPOOL_ALL(exp2) NVRTCPOOL_ALL(expm1)
NVRTCPOOL_ALL(log) NVRTCPOOL_ALL(log2) NVRTCPOOL_ALL(log10) NVRTCPOOL_ALL(log1p) NVRTCPOOL_ALL(logb)
NVRTCPOOL_ALL(ilogb) NVRTCPOOL_ALL(sin) NVRTCPOOL_ALL(cos) NVRTCPOOL_ALL(tan) NVRTCPOOL_ALL(asin) NVRTCPOOL_ALL(acos)
NVRTCPOOL_ALL(atan) NVRTCPOOL_ALL(atan2) NVRTCPOOL_ALL(sinh) NVRTCPOOL_ALL(cosh) NVRTCPOOL_ALL(tanh)
NVRTCPOOL_ALL(asinh) NVRTCPOOL_ALL(acosh) NVRTCPOOL_ALL(atanh) NVRTCPOOL_ALL(erf) NVRTCPOOL_ALL(erfc)
NVRTCPOOL_ALL(tgamma) NVRTCPOOL_ALL(lgamma) NVRTCPOOL_ALL(floor) NVRTCPOOL_ALL(ceil) NVRTCPOOL_ALL(trunc)
NVRTCPOOL_ALL(round) NVRTCPOOL_ALL(lround) NVRTCPOOL_ALL(llround) NVRTCPOOL_ALL(rint) NVRTCPOOL_ALL(lrint)
NVRTCPOOL_ALL(llrint) NVRTCPOOL_ALL(nearbyint) NVRTCPOOL_ALL(fabs) NVRTCPOOL_ALL(fmin) NVRTCPOOL_ALL(fmax)
NVRTCPOOL_ALL(fdim) NVRTCPOOL_ALL(fma) NVRTCPOOL_ALL(fmod) NVRTCPOOL_ALL(remainder) NVRTCPOOL_ALL(copysign)
NVRTCPOOL_ALL(nextafter)
NVRTCPOOL_FIRST(ldexp) NVRTCPOOL_FIRST(scalbn) NVRTCPOOL_FIRST(scalbln) NVRTCPOOL_FIRST(frexp) NVRTCPOOL_FIRST(modf)
NVRTCPOOL_TEST(isnan) NVRTCPOOL_TEST(isinf) NVRTCPOOL_TEST(isfinite) NVRTCPOOL_TEST(signbit)
NVRTCPOOL_SAME(hypotf) NVRTCPOOL_SAME(remquo) NVRTCPOOL_SAME(remquof) NVRTCPOOL_SAME(nan) NVRTCPOOL_SAME(nanf)
NVRTCPOOL_SAME(labs) NVRTCPOOL_SAME(llabs)
NVRTCPOOL_RELATION(isless, x < y) NVRTCPOOL_RELATION(islessequal, x <= y) NVRTCPOOL_RELATION(isgreater, x > y)
NVRTCPOOL_RELATION(isgreaterequal, x >= y) NVRTCPOOL_RELATION(islessgreater, x < y || x > y)
NVRTCPOOL_RELATION(isunordered, x != x || y != y)
NVRTCPOOL(hypot, nvrtcpool_detail::hypot(NVRTCPOOL_REALS))
NVRTCPOOL(fpclassify, nvrtcpool_detail::fpclassify(NVRTCPOOL_REALS))
NVRTCPOOL(isnormal, nvrtcpool_detail::fpclassify(NVRTCPOOL_REALS) == FP_NORMAL)
NVRTCPOOL(abs, ::fabs(nvrtcpool_detail::floating<T>(x), y...))
template <class T, class... None> __device__ constexpr nvrtcpool_detail::signed_integer<T> abs(T x, None...) {
  return x < 0 ? -x : x;
}

#undef NVRTCPOOL
#undef NVRTCPOOL_REALS
#undef NVRTCPOOL_SAME
#undef NVRTCPOOL_ALL
#undef NVRTCPOOL_FIRST
#undef NVRTCPOOL_TEST
#undef NVRTCPOOL_RELATION

}  // namespace nvrtcpool_math

namespace std { using namespace ::nvrtcpool_math; }
