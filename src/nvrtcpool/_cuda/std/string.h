// NVRTC declares memcpy and memset by itself. A source may have its own version of any other function here, with any
// signature, and ours never takes a call that the source's can take. But a global function that wraps the standard one
// would then call itself. So a call that C++ would give to the standard function instead is an error, as under nvcc.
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

// A parameter that takes what a _Tp takes, but by a user-defined conversion, which ranks below every other match.
template <class _Tp> struct __weak {
  _Tp __value;
  template <class _Up> __device__ static _Up &&__any();
  template <class _Class, class = int _Class::*> __device__ static void __converts(const _Class &, _Tp);

  __device__ constexpr __weak(_Tp __x) : __value(__x) {}
  template <class _Up, class = decltype(__converts(__any<_Up>(), __any<_Up>()))>
  __device__ constexpr __weak(_Up &&__x) : __value(static_cast<_Up &&>(__x)) {}
  __device__ constexpr operator _Tp() const { return __value; }
};

template <class _Tp, class _Up> struct __foreign { __device__ static void __takes(_Up); };
template <class _Tp> struct __foreign<_Tp, _Tp> {};
template <class _Tp> struct __foreign<_Tp, __weak<_Tp>> {};
}  // namespace __nvrtcpool_string

// An argument that fits the parameters that a _Tp fits, except ours. So a call of `strlen` with one for `const char *`
// compiles only if the source has something like `strlen(const void *)`. Being global, it finds later declarations too.
template <class _Tp, class _Late> struct __nvrtcpool_unlike {
  template <class _Up, class = decltype(__nvrtcpool_string::__foreign<_Tp, _Up>::__takes(*(_Tp *)0))>
  __device__ operator _Up() const;
};
// In place of a pointer, one that only a template such as `strlen(const T *)` can take.
template <class _Late> __device__ volatile __nvrtcpool_unlike<int, _Late> *__nvrtcpool_retyped(const void *);
template <class _Late> __device__ int __nvrtcpool_retyped(int);

// The first template takes calls. Only a pointer to a function can choose the second, since no call gives its result.
#define _NVRTCPOOL_YIELD(_Name, _Parameters, _Arguments)                                                              \
  template <class... _None>                                                                                           \
  _NVRTCPOOL_STRING auto _Name _Parameters -> decltype(__nvrtcpool_string::_Name _Arguments) {                        \
    return __nvrtcpool_string::_Name _Arguments;                                                                      \
  }                                                                                                                   \
  template <class _Result, class... _All> _NVRTCPOOL_STRING _Result _Name(_All... __all) {                            \
    return __nvrtcpool_string::_Name(__all...);                                                                       \
  }
// The standard signature, which refuses the calls that it wins. It exists only if the source's takes _Arguments.
// _Late puts that question off until each call. Its own _Parameters must not take them, or the question never ends.
#define _NVRTCPOOL_CONTEST(_Name, _Parameters, _Arguments)                                                            \
  template <class _Late = void> __device__ auto _Name _Parameters -> decltype(_Name _Arguments) {                     \
    static_assert(!sizeof(_Late *), "the standard " #_Name " fits a call better than your own: rename yours");        \
  }
#define _Weak __nvrtcpool_string::__weak
#define _Like(_Tp) *(_Tp *)0
#define _Unlike(_Tp) __nvrtcpool_unlike<_Tp, _Late>()
#define _Retyped(_Tp) __nvrtcpool_retyped<_Late>(_Like(_Tp))
#define _NVRTCPOOL_TWO(_Name, _First, _Second)                                                                        \
  _NVRTCPOOL_YIELD(_Name, (_Weak<_First> __a, _Weak<_Second> __b), (__a, __b))                                        \
  _NVRTCPOOL_CONTEST(_Name, (_First, _Second), (_Retyped(_First), _Retyped(_Second)))                                 \
  _NVRTCPOOL_CONTEST(_Name, (_First, _Second), (_Unlike(_First), _Like(_Second)))                                     \
  _NVRTCPOOL_CONTEST(_Name, (_First, _Second), (_Like(_First), _Unlike(_Second)))
#define _NVRTCPOOL_COUNTED(_Name, _First, _Second)                                                                    \
  _NVRTCPOOL_YIELD(_Name, (_Weak<_First> __a, _Weak<_Second> __b, _Weak<size_t> __c), (__a, __b, __c))                \
  _NVRTCPOOL_CONTEST(_Name, (_First, _Second, size_t), (_Retyped(_First), _Retyped(_Second), _Like(size_t)))          \
  _NVRTCPOOL_CONTEST(_Name, (_First, _Second, size_t), (_Unlike(_First), _Like(_Second), _Like(size_t)))              \
  _NVRTCPOOL_CONTEST(_Name, (_First, _Second, size_t), (_Like(_First), _Unlike(_Second), _Like(size_t)))              \
  _NVRTCPOOL_CONTEST(_Name, (_First, _Second, size_t), (_Like(_First), _Like(_Second), _Unlike(size_t)))

_NVRTCPOOL_YIELD(strlen, (_Weak<const char *> __a), (__a))
_NVRTCPOOL_CONTEST(strlen, (const char *), (_Retyped(const char *)))
_NVRTCPOOL_CONTEST(strlen, (const char *), (_Unlike(const char *)))
_NVRTCPOOL_TWO(strcmp, const char *, const char *)
_NVRTCPOOL_TWO(strchr, const char *, int)
_NVRTCPOOL_TWO(strrchr, const char *, int)
_NVRTCPOOL_TWO(strcpy, char *, const char *)
_NVRTCPOOL_COUNTED(strncmp, const char *, const char *)
_NVRTCPOOL_COUNTED(strncpy, char *, const char *)
_NVRTCPOOL_COUNTED(memcmp, const void *, const void *)
_NVRTCPOOL_COUNTED(memchr, const void *, int)
_NVRTCPOOL_COUNTED(memmove, void *, const void *)

#undef _Like
#undef _Retyped
#undef _Unlike
#undef _Weak
#undef _NVRTCPOOL_CONTEST
#undef _NVRTCPOOL_COUNTED
#undef _NVRTCPOOL_STRING
#undef _NVRTCPOOL_TWO
#undef _NVRTCPOOL_YIELD
