// Several times as costly to parse as a worker demands before it precompiles, and quick to reuse.
#pragma once
#define ONE(n) struct filler##n { int a, b; __device__ int sum(int c) const { return a * c + b; } };
#define TEN(n) ONE(n##0) ONE(n##1) ONE(n##2) ONE(n##3) ONE(n##4) ONE(n##5) ONE(n##6) ONE(n##7) ONE(n##8) ONE(n##9)
#define HUNDRED(n) TEN(n##0) TEN(n##1) TEN(n##2) TEN(n##3) TEN(n##4) TEN(n##5) TEN(n##6) TEN(n##7) TEN(n##8) TEN(n##9)
#define FIVE_HUNDRED(n) HUNDRED(n##0) HUNDRED(n##1) HUNDRED(n##2) HUNDRED(n##3) HUNDRED(n##4)
FIVE_HUNDRED(1) FIVE_HUNDRED(2) FIVE_HUNDRED(3) FIVE_HUNDRED(4) FIVE_HUNDRED(5) FIVE_HUNDRED(6) FIVE_HUNDRED(7)
__device__ constexpr unsigned churn(unsigned x) { for (int i = 0; i < 20000; ++i) x = x * 1664525u + 1013904223u; return x; }
#undef ONE
#define ONE(n) static_assert(churn(n) != n, "");
TEN(1) TEN(2) TEN(3)
template <class _Tp> struct pair { _Tp first, second; };
