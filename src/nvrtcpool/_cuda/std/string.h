#pragma once
// NVRTC declares memcpy and memset by itself. The others are templates, so that a source may still define its own.
#include "stddef.h"

#define NVRTCPOOL template <class... None> __device__
NVRTCPOOL size_t strlen(const char *text) {
  size_t length = 0;
  while (text[length]) length++;
  return length;
}
NVRTCPOOL int memcmp(const void *one, const void *other, size_t count) {
  const unsigned char *a = (const unsigned char *)one, *b = (const unsigned char *)other;
  for (size_t i = 0; i < count; i++)
    if (a[i] != b[i]) return a[i] - b[i];
  return 0;
}
NVRTCPOOL int strncmp(const char *a, const char *b, size_t count) {
  for (size_t i = 0; i < count; i++)
    if (a[i] != b[i] || !a[i]) return (unsigned char)a[i] - (unsigned char)b[i];
  return 0;
}
NVRTCPOOL int strcmp(const char *a, const char *b) { return ::strncmp(a, b, ~size_t(0)); }
NVRTCPOOL void *memchr(const void *bytes, int wanted, size_t count) {
  for (size_t i = 0; i < count; i++)
    if (((const char *)bytes)[i] == (char)wanted) return (char *)bytes + i;
  return nullptr;
}
NVRTCPOOL char *strchr(const char *text, int wanted) { return (char *)::memchr(text, wanted, ::strlen(text) + 1); }
NVRTCPOOL char *strrchr(const char *text, int wanted) {
  for (size_t i = ::strlen(text) + 1; i--;)
    if (text[i] == (char)wanted) return (char *)text + i;
  return nullptr;
}
NVRTCPOOL void *memmove(void *to, const void *from, size_t count) {
  for (size_t step = 0; step < count; step++) {
    size_t i = (size_t)to < (size_t)from ? step : count - 1 - step;
    ((char *)to)[i] = ((const char *)from)[i];
  }
  return to;
}
NVRTCPOOL char *strcpy(char *to, const char *from) { return (char *)::memcpy(to, from, ::strlen(from) + 1); }
NVRTCPOOL char *strncpy(char *to, const char *from, size_t count) {
  for (size_t i = 0; i < count; i++) to[i] = *from ? *from++ : 0;
  return to;
}
#undef NVRTCPOOL
