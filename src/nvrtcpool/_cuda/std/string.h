// NVRTC declares memcpy and memset by itself. A source may have its own version of any other function here, with any
// signature, and that version wins every call that it can take.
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
}  // namespace __nvrtcpool_string

// The first template takes calls. Only a pointer to a function can choose the second, since no call gives its result.
#define _NVRTCPOOL_GLOBAL(_Name, _Parameters, _Arguments)                                                             \
  template <class... _None>                                                                                           \
  _NVRTCPOOL_STRING auto _Name _Parameters -> decltype(__nvrtcpool_string::_Name _Arguments) {                        \
    return __nvrtcpool_string::_Name _Arguments;                                                                      \
  }                                                                                                                   \
  template <class _Result, class... _All> _NVRTCPOOL_STRING _Result _Name(_All... __all) {                            \
    return __nvrtcpool_string::_Name(__all...);                                                                       \
  }
#define _Weak __nvrtcpool_string::__weak
_NVRTCPOOL_GLOBAL(strlen, (_Weak<const char *> __a), (__a))
_NVRTCPOOL_GLOBAL(memcmp, (_Weak<const void *> __a, _Weak<const void *> __b, _Weak<size_t> __c), (__a, __b, __c))
_NVRTCPOOL_GLOBAL(strncmp, (_Weak<const char *> __a, _Weak<const char *> __b, _Weak<size_t> __c), (__a, __b, __c))
_NVRTCPOOL_GLOBAL(strcmp, (_Weak<const char *> __a, _Weak<const char *> __b), (__a, __b))
_NVRTCPOOL_GLOBAL(memchr, (_Weak<const void *> __a, _Weak<int> __b, _Weak<size_t> __c), (__a, __b, __c))
_NVRTCPOOL_GLOBAL(strchr, (_Weak<const char *> __a, _Weak<int> __b), (__a, __b))
_NVRTCPOOL_GLOBAL(strrchr, (_Weak<const char *> __a, _Weak<int> __b), (__a, __b))
_NVRTCPOOL_GLOBAL(memmove, (_Weak<void *> __a, _Weak<const void *> __b, _Weak<size_t> __c), (__a, __b, __c))
_NVRTCPOOL_GLOBAL(strcpy, (_Weak<char *> __a, _Weak<const char *> __b), (__a, __b))
_NVRTCPOOL_GLOBAL(strncpy, (_Weak<char *> __a, _Weak<const char *> __b, _Weak<size_t> __c), (__a, __b, __c))
#undef _Weak
#undef _NVRTCPOOL_GLOBAL
#undef _NVRTCPOOL_STRING
