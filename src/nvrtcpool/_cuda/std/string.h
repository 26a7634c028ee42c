#pragma once
// NVRTC declares memcpy and memset by itself. The others are templates, so that they clash with none of a source's own.
#include "stddef.h"

#if __cplusplus >= 201402L
#define _NVRTCPOOL_STRING template <class... _None> __device__ constexpr
#else
#define _NVRTCPOOL_STRING template <class... _None> __device__
#endif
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
_NVRTCPOOL_STRING int strcmp(const char *__a, const char *__b) { return ::strncmp(__a, __b, ~size_t(0)); }
_NVRTCPOOL_STRING void *memchr(const void *__bytes, int __wanted, size_t __count) {
  for (size_t __i = 0; __i < __count; __i++)
    if (((const char *)__bytes)[__i] == (char)__wanted) return (char *)__bytes + __i;
  return nullptr;
}
_NVRTCPOOL_STRING char *strchr(const char *__text, int __wanted) {
  return (char *)::memchr(__text, __wanted, ::strlen(__text) + 1);
}
_NVRTCPOOL_STRING char *strrchr(const char *__text, int __wanted) {
  for (size_t __i = ::strlen(__text) + 1; __i--;)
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
  return (char *)::memcpy(__to, __from, ::strlen(__from) + 1);
}
_NVRTCPOOL_STRING char *strncpy(char *__to, const char *__from, size_t __count) {
  for (size_t __i = 0; __i < __count; __i++) __to[__i] = *__from ? *__from++ : 0;
  return __to;
}
#undef _NVRTCPOOL_STRING
