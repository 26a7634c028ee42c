// Twice as costly to parse as a checkpoint demands, even on a fast machine, and quick to fork.
#pragma once
__device__ constexpr unsigned churn(unsigned x) { for (int i = 0; i < 28000; ++i) x = x * 1664525u + 1013904223u; return x; }
#define ONE(n) static_assert(churn(n) != n, "");
#define TEN(n) ONE(n##0) ONE(n##1) ONE(n##2) ONE(n##3) ONE(n##4) ONE(n##5) ONE(n##6) ONE(n##7) ONE(n##8) ONE(n##9)
TEN(1)
template <class _Tp> struct pair { _Tp first, second; };
