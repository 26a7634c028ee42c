// NVRTC declares memcpy and memset by itself. A source may have its own version of any other function here, which takes
// the calls that it fits at least as well. Ours must go on winning the rest, or a wrapper would call itself. But if a
// *rival* could take such a call, the call is an error, as it is under nvcc, whose versions are for the host.
#pragma once
#include "stddef.h"

#if __cplusplus >= 201402L
#define _NVRTCPOOL_STRING __device__ constexpr
#else
#define _NVRTCPOOL_STRING __device__ inline
#endif

namespace __nvrtcpool_string {
_NVRTCPOOL_STRING size_t strlen(const char *__text) {
  size_t __length = 0;
  while (__text[__length]) __length++;
  return __length;
}
_NVRTCPOOL_STRING int memcmp(const void *__one, const void *__other, size_t __count) {
  const unsigned char *__a = (const unsigned char *)__one, *__b = (const unsigned char *)__other;
  for (size_t __i = 0; __i < __count; __i++)
    if (__a[__i] != __b[__i]) return __a[__i] - __b[__i];
  return 0;
}
_NVRTCPOOL_STRING int strncmp(const char *__a, const char *__b, size_t __count) {
  for (size_t __i = 0; __i < __count; __i++)
    if (__a[__i] != __b[__i] || !__a[__i]) return (unsigned char)__a[__i] - (unsigned char)__b[__i];
  return 0;
}
_NVRTCPOOL_STRING int strcmp(const char *__a, const char *__b) { return strncmp(__a, __b, ~size_t(0)); }
_NVRTCPOOL_STRING void *memchr(const void *__bytes, int __wanted, size_t __count) {
  for (size_t __i = 0; __i < __count; __i++)
    if (((const char *)__bytes)[__i] == (char)__wanted) return (char *)__bytes + __i;
  return nullptr;
}
_NVRTCPOOL_STRING char *strchr(const char *__text, int __wanted) {
  return (char *)memchr(__text, __wanted, strlen(__text) + 1);
}
_NVRTCPOOL_STRING char *strrchr(const char *__text, int __wanted) {
  for (size_t __i = strlen(__text) + 1; __i--;)
    if (__text[__i] == (char)__wanted) return (char *)__text + __i;
  return nullptr;
}
_NVRTCPOOL_STRING void *memmove(void *__to, const void *__from, size_t __count) {
  for (size_t __step = 0; __step < __count; __step++) {
    size_t __i = (size_t)__to < (size_t)__from ? __step : __count - 1 - __step;
    ((char *)__to)[__i] = ((const char *)__from)[__i];
  }
  return __to;
}
_NVRTCPOOL_STRING char *strcpy(char *__to, const char *__from) {
  return (char *)::memcpy(__to, __from, strlen(__from) + 1);
}
_NVRTCPOOL_STRING char *strncpy(char *__to, const char *__from, size_t __count) {
  for (size_t __i = 0; __i < __count; __i++) __to[__i] = *__from ? *__from++ : 0;
  return __to;
}

template <class _Tp, class> struct __just { typedef _Tp type; };
template <class _Tp, class _Up> struct __differ { typedef void type; };
template <class _Tp> struct __differ<_Tp, _Tp> {};
template <class _Tp> __device__ _Tp __any();
template <class _Tp> __device__ void __takes(_Tp);
}  // namespace __nvrtcpool_string

// A rival is found by calling it with arguments that ours cannot take. Their types lead the lookup to the global and the
// unnamed namespace, even to what is declared later. No type leads it to a namespace that `using namespace` opens.
namespace { struct __nvrtcpool_unnamed; }
// It fits each parameter that a _Tp fits, except a _Tp itself. So for `const char *`, it finds `strlen(const void *)`.
template <class _Tp, class = __nvrtcpool_unnamed> struct __nvrtcpool_other {
  template <class _Up, class = typename __nvrtcpool_string::__differ<_Tp, _Up>::type,
            class = decltype(__nvrtcpool_string::__takes<_Up>(__nvrtcpool_string::__any<_Tp>()))>
  __device__ operator _Up() const;
};

namespace __nvrtcpool_string {
// In place of a pointer, one that only a template can take.
template <class _Tp> struct __retyped { typedef _Tp type; };
template <class _Tp> struct __retyped<_Tp *> { typedef volatile __nvrtcpool_other<int> *type; };

// Whether a _Call compiles with an __nvrtcpool_other in one of the places that are _Left, or else with retyped pointers.
template <class _Call, class _Tried, class... _Left> struct __rival;
template <class _Call, class... _Tried> struct __rival<_Call, void(_Tried...)> {
  enum { __exists = sizeof(_Call::template __compiles<typename __retyped<_Tried>::type...>(0)) == 1 };
};
template <class _Call, class... _Tried, class _Tp, class... _Left>
struct __rival<_Call, void(_Tried...), _Tp, _Left...> {
  enum {  // a static member would end up in the binary
    __exists = sizeof(_Call::template __compiles<_Tried..., __nvrtcpool_other<_Tp>, _Left...>(0)) == 1 ||
               __rival<_Call, void(_Tried..., _Tp), _Left...>::__exists
  };
};
template <class _Call, class... _All> __device__ __rival<_Call, void(), _All...> __rival_for(_All...);
}  // namespace __nvrtcpool_string

// Ours are templates, so a plain function wins a tie. Their parameters depend on _None, so that a tie with a template of
// the source's is ambiguous, and so that the search for a rival waits until one of ours is used.
#define _NVRTCPOOL_GLOBAL(_Result, _Name, _Parameters, _Arguments)                                                    \
  struct __nvrtcpool_call_##_Name {                                                                                   \
    template <class... _All, class = decltype(_Name(__nvrtcpool_string::__any<_All>()...))>                           \
    __device__ static char __compiles(int);                                                                           \
    template <class...> __device__ static long __compiles(...);                                                       \
  };                                                                                                                  \
  template <class _None = void> _NVRTCPOOL_STRING _Result _Name _Parameters {                                         \
    static_assert(!decltype(__nvrtcpool_string::__rival_for<__nvrtcpool_call_##_Name> _Arguments)::__exists,          \
                  "the standard " #_Name " would take a call that your own " #_Name " can take: rename yours");       \
    return __nvrtcpool_string::_Name _Arguments;                                                                      \
  }
#define _Of(_Tp) typename __nvrtcpool_string::__just<_Tp, _None>::type
_NVRTCPOOL_GLOBAL(size_t, strlen, (_Of(const char *) __a), (__a))
_NVRTCPOOL_GLOBAL(int, memcmp, (_Of(const void *) __a, _Of(const void *) __b, _Of(size_t) __c), (__a, __b, __c))
_NVRTCPOOL_GLOBAL(int, strncmp, (_Of(const char *) __a, _Of(const char *) __b, _Of(size_t) __c), (__a, __b, __c))
_NVRTCPOOL_GLOBAL(int, strcmp, (_Of(const char *) __a, _Of(const char *) __b), (__a, __b))
_NVRTCPOOL_GLOBAL(void *, memchr, (_Of(const void *) __a, _Of(int) __b, _Of(size_t) __c), (__a, __b, __c))
_NVRTCPOOL_GLOBAL(char *, strchr, (_Of(const char *) __a, _Of(int) __b), (__a, __b))
_NVRTCPOOL_GLOBAL(char *, strrchr, (_Of(const char *) __a, _Of(int) __b), (__a, __b))
_NVRTCPOOL_GLOBAL(void *, memmove, (_Of(void *) __a, _Of(const void *) __b, _Of(size_t) __c), (__a, __b, __c))
_NVRTCPOOL_GLOBAL(char *, strcpy, (_Of(char *) __a, _Of(const char *) __b), (__a, __b))
_NVRTCPOOL_GLOBAL(char *, strncpy, (_Of(char *) __a, _Of(const char *) __b, _Of(size_t) __c), (__a, __b, __c))
#undef _Of
#undef _NVRTCPOOL_GLOBAL
#undef _NVRTCPOOL_STRING
