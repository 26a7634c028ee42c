// What costly.h declares, without its cost.
#pragma once
__device__ constexpr unsigned churn(unsigned x) { for (int i = 0; i < 10; ++i) x = x * 1664525u + 1013904223u; return x; }
#define ONE(n) static_assert(churn(n) != n, "");
#define TEN(n) ONE(n##0) ONE(n##1) ONE(n##2) ONE(n##3) ONE(n##4) ONE(n##5) ONE(n##6) ONE(n##7) ONE(n##8) ONE(n##9)
TEN(1)
template <class _Tp> struct pair { _Tp first, second; };
