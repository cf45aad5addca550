"""The definitions that the text of ``loops`` needs, on the CPU and on a GPU.

A loop's turns are dealt out to ``LANES`` lanes, each with partial sums of its own. On a GPU the
lanes are threads, and on the CPU the elements of a vector register. Sums have one fixed order.
"""

from .text import CUDA_CONSTANTS

CPU_LANES = 8
# Glibc has vector forms of these since version 2.22, and of the others since 2.35.
_EARLY, _LATE = "exp log sin cos", "exp2 expm1 log2 log10 log1p tan asin acos atan erf erfc"
_HYPERBOLIC = "sinh cosh tanh asinh acosh atanh"

_COMMON = r"""
struct Sum { template <class T> INLINE T operator()(T a, T b) { return a + b; } };
struct Prod { template <class T> INLINE T operator()(T a, T b) { return a * b; } };
struct Amax { template <class T> INLINE T operator()(T a, T b) { return larger(a, b); } };
struct Amin {
  template <class T> INLINE T operator()(T a, T b) { return (a < b) | (a != a) ? a : b; }
};

template <class Op, class T, int N> INLINE void scan(Op op, T (&values)[N]) {
  for (int i = 1; i < N; ++i) values[i] = op(values[i - 1], values[i]);
}

// Reflection, recurrence, and then the asymptotic series.
FUNCTION double digamma(double x) {
  const double pi = 3.14159265358979323846;
  if (x == 0) return copysign(double(INFINITY), -x);
  if (x < 0 && x == trunc(x)) return NAN;
  double sum = 0;
  if (x < 0) { sum = -pi / tan(pi * (x - trunc(x))); x = 1 - x; }
  for (; x < 16; x += 1) sum -= 1 / x;
  const double z = 1 / (x * x);
  const double tail = 1 / 12. - z * (1 / 120. - z * (1 / 252. - z * (1 / 240. - z / 132)));
  return sum + log(x) - 0.5 / x - z * tail;
}
INLINE float digammaf(float x) { return digamma(x); }
"""

CUDA = (
    CUDA_CONSTANTS
    + r"""
#define INLINE __device__ __forceinline__
#define FUNCTION __device__ __noinline__
#define SHARE(length) (((length) + LANES - 1) / LANES)
#define OWN(i) turn
#define EACH(i, length) UNROLL for (int turn = 0; turn < SHARE(length); ++turn) { \
  const int i = turn * LANES + lane; if ((length) % LANES == 0 || i < (length)) {
#define END }}
#define PARTIAL(T, name, start) T name = start;
#define ADD(Op, name, value) name = Op()(name, value);
#define ADD_PRODUCT(name, a, b) name = fma(a, b, name);
#define ALL_HAVE_READ if (LANES == 32) __syncwarp();
#define ANY(condition) (LANES == 1 ? (condition) : __any_sync(~0u, condition))

template <class T> INLINE T larger(T a, T b) { return (a > b) | (a != a) ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// Every lane ends with the same bits, so they all take the same steps.
template <class Op, class T> INLINE T total(Op op, T value) {
  #pragma unroll
  for (int gap = LANES / 2; gap; gap /= 2) value = op(value, T(__shfl_xor_sync(~0u, value, gap)));
  return value;
}
"""
    + _COMMON
)


# Hundreds of inlined copies of these would take NVRTC a minute.
LONG_FUNCTIONS = "sin", "cos", "tan", "pow", "log", "erf", "erfc", "lgamma", "tanh"
CUDA_WITH_CALLS = CUDA + "".join(
    f"template <class... T> FUNCTION auto called_{name}(T... x) {{ return {name}(x...); }}\n"
    f"#define {name} called_{name}\n"
    for own in LONG_FUNCTIONS
    for name in (own, f"{own}f")
)


def _declared(names: str, vectors: str, count: int = 1) -> str:
    return "".join(
        f'extern "C" {kind} {name}{suffix}({", ".join([kind] * count)}) noexcept '
        f"__attribute__((const)) {vectors};\n"
        for name in names.split()
        for kind, suffix in (("float", "f"), ("double", ""))
    )


# Including <cmath> would take longer than all the rest, and hide the vector forms.
CPU = (
    r"""
#if defined(__linux__) && defined(__AVX2__) && !defined(__clang__)
#include <features.h>
#endif
#if __GLIBC__ == 2
#define VECTORS __attribute__((simd("notinbranch")))
#else
#define VECTORS
#endif
#if __GLIBC_MINOR__ >= 35
#define LATE_VECTORS VECTORS
#else
#define LATE_VECTORS
#endif
"""
    + _declared(_EARLY, "VECTORS")
    + _declared("pow", "VECTORS", 2)
    + _declared(f"{_LATE} {_HYPERBOLIC}", "LATE_VECTORS")
    + _declared("atan2 hypot", "LATE_VECTORS", 2)
    + _declared("sqrt fabs floor ceil trunc rint lgamma", "")
    + _declared("copysign fmod", "", 2)
    + r"""
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define INLINE inline __attribute__((always_inline))
#define FUNCTION static
#define SHARE(length) (length)
#define OWN(i) i
#define EACH(i, length) for (int first = 0; first < (length); first += LANES) { \
  const int used = (length) % LANES && (length) - first < LANES ? (length) % LANES : LANES; \
  _Pragma("omp simd") for (int lane = 0; lane < used; ++lane) { const int i = first + lane;
#define END }}
#define PARTIAL(T, name, s) T name[LANES] = {s, s, s, s, s, s, s, s};
#define ADD(Op, name, value) name[lane] = Op()(name[lane], value);
#define ADD_PRODUCT(name, a, b) name[lane] = fma(a, b, name[lane]);
#define ALL_HAVE_READ
#define ANY(condition) (condition)
#define fmaf fma

#if defined(__FMA__) || defined(__aarch64__)
INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
template <class T> INLINE T fma(T a, T b, T c) { return a * b + c; }
#endif

template <class T> INLINE T larger(T a, T b) { return (a > b) | (a != a) ? a : b; }

template <class Op, class T> INLINE T total(Op op, const T (&v)[LANES]) {
  return op(op(op(v[0], v[4]), op(v[2], v[6])), op(op(v[1], v[5]), op(v[3], v[7])));
}

// GCC 12's vectoriser drops a cast to float and back.
INLINE double widened(float x) { volatile float kept = x; return kept; }

template <class T> INLINE T dot(const T *a, const T *b, int length) {
  T parts[2 * LANES] = {}, sum = 0;
  int first = 0;
  for (; first + 2 * LANES <= length; first += 2 * LANES) {
    _Pragma("omp simd")
    for (int i = 0; i < 2 * LANES; ++i) parts[i] = fma(a[first + i], b[first + i], parts[i]);
  }
  for (; first < length; ++first) sum = fma(a[first], b[first], sum);
  for (int i = 0; i < LANES; ++i) sum += parts[i] + parts[i + LANES];
  return sum;
}

// The rows of R in a QR factorisation, with LAPACK's signs.
template <int HEIGHT, int WIDTH, class T> static void householder(const T *const *columns, T *r) {
  T a[WIDTH][HEIGHT];
  for (int j = 0; j < WIDTH; ++j) __builtin_memcpy(a[j], columns[j], sizeof a[j]);
  for (int k = 0; k < WIDTH && k < HEIGHT; ++k) {
    const int below = HEIGHT - k - 1;
    T *v = a[k] + k + 1;
    const T head = a[k][k], rest = dot(v, v, below);
    if (rest == 0) continue;
    const T pivot = -copysign(sqrt(head * head + rest), head), scale = 1 / (head - pivot);
    for (int i = 0; i < below; ++i) v[i] *= scale;
    for (int j = k + 1; j < WIDTH; ++j) {
      T *u = a[j] + k + 1;
      const T share = (head - pivot) / pivot * (a[j][k] + dot(v, u, below));
      a[j][k] += share;
      _Pragma("omp simd") for (int i = 0; i < below; ++i) u[i] = fma(share, v[i], u[i]);
    }
    a[k][k] = pivot;
  }
  for (int k = 0; k < WIDTH; ++k)
    for (int j = 0; j < WIDTH; ++j) r[k * WIDTH + j] = k <= j && k < HEIGHT ? a[j][k] : 0;
}
"""
    + _COMMON
)
