"""C++ preludes for the CPU and for CUDA, with the macros and helpers that generated code uses.

A loop's iterations are divided among ``LANES`` lanes, each with separate partial sums. On a GPU the
lanes are threads, and on the CPU the elements of a vector register. Sums have one fixed order.

On a GPU, each lane keeps its elements of an array in registers. But with ``NEAR`` bytes of shared
memory, the lanes are a thread block and can read any element. Arrays beyond that go to ``scratch``.
"""

from .text import CUDA_CONSTANTS

CPU_LANES = 8
# Glibc has vector forms of these since version 2.22, and of the others since 2.35.
_EARLY, _LATE = "exp log sin cos", "exp2 expm1 log2 log10 log1p tan asin acos atan erf erfc"
_HYPERBOLIC = "sinh cosh tanh asinh acosh atanh"

# Below this, the squares of a column's entries underflow, and its reflection would change lengths.
_LEAST_SQUARE = "#define LEAST_SQUARE(T) T(sizeof(T) == 4 ? 1e-31 : 1e-292)\n"
_COMMON = r"""
struct Sum { template <class T> INLINE T operator()(T a, T b) { return a + b; } };
struct Prod { template <class T> INLINE T operator()(T a, T b) { return a * b; } };
struct Amax { template <class T> INLINE T operator()(T a, T b) { return larger(a, b); } };
struct Amin {
  template <class T> INLINE T operator()(T a, T b) { return (a < b) | (a != a) ? a : b; }
};

#define SCAN(Op, name, length) \
  if (!lane) for (int i = 1; i < (length); ++i) name[i] = Op()(name[i - 1], name[i]); \
  SYNC

// Back substitution, with a triangular matrix whose diagonal is 1.
template <int WIDTH, class Upper, class Right, class T>
INLINE void substitute(Upper upper, Right right, T *x, int lane) {
  EACH(row, WIDTH) x[row] = right(row, 0); END
  for (int column = WIDTH - 1; column; --column) {
    const T known = x[column];
    EACH(row, WIDTH) if (row < column) x[row] -= upper(row, column) * known; END
  }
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
    + _LEAST_SQUARE
    + r"""
#define INLINE __device__ __forceinline__
#define FUNCTION __device__ __noinline__
#define SHARE(length) (((length) + LANES - 1) / LANES)
#define SYNC if (LANES > 32) __syncthreads(); else if (LANES == 32) __syncwarp();
#if NEAR
__shared__ __align__(16) char near[NEAR];
#define ARRAY(T, name, length, offset) \
  T *const name = (T *)(((offset) + (length) * sizeof(T) <= NEAR ? near : scratch) + (offset));
#define OWN(i) i
#define END }} SYNC
#else
#define ARRAY(T, name, length, offset) T name[SHARE(length)];
#define OWN(i) turn
#define END }}
#endif
#define EACH(i, length) UNROLL for (int turn = 0; turn < SHARE(length); ++turn) { \
  const int i = turn * LANES + lane; if ((length) % LANES == 0 || i < (length)) {
#define PARTIAL(T, name, start) T name = start;
#define ADD(Op, name, value) name = Op()(name, value);
#define ADD_PRODUCT(name, a, b) name = fma(a, b, name);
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
  for (int gap = (LANES < 32 ? LANES : 32) / 2; gap; gap /= 2)
    value = op(value, T(__shfl_xor_sync(~0u, value, gap)));
#if LANES > 32
  __shared__ T of_warps[LANES / 32];
  of_warps[threadIdx.x / 32] = value;
  SYNC
  value = of_warps[0];
  for (int warp = 1; warp < LANES / 32; ++warp) value = op(value, of_warps[warp]);
  SYNC
#endif
  return value;
}

template <int LENGTH, class T> INLINE T dot(const T *a, const T *b) {
  T parts[4] = {};
  #pragma unroll
  for (int i = 0; i < LENGTH; ++i) parts[i % 4] = fma(a[i], b[i], parts[i % 4]);
  return (parts[0] + parts[1]) + (parts[2] + parts[3]);
}

// The rows of R in a QR factorisation, for columns of about unit size. Each lane has a column,
// and reflections fold one tile of rows after another into R.
template <int HEIGHT, int WIDTH, class Matrix, class T>
INLINE void householder(Matrix matrix, T *r, int lane) {
  const int TILE = 32, column = lane < WIDTH ? lane : WIDTH - 1;
  // The pivot's column. There are two, so that no lane overwrites what another still reads.
  __shared__ __align__(16) T pivots[2][TILE + 4];
  int parity = 0;
  if (lane < WIDTH) for (int k = 0; k < WIDTH; ++k) r[k * WIDTH + lane] = 0;
  #pragma unroll 1
  for (int first = 0; first < HEIGHT; first += TILE) {
    T a[TILE];
    #pragma unroll
    for (int i = 0; i < TILE; ++i) a[i] = first + i < HEIGHT ? matrix(first + i, column) : 0;
    #pragma unroll 1
    for (int k = 0; k < WIDTH; ++k, parity ^= 1) {
      const bool is_left = k <= lane && lane < WIDTH;
      const T above = is_left ? r[k * WIDTH + lane] : 0;
      T *v = pivots[parity];
      if (lane == k) {
        #pragma unroll
        for (int i = 0; i < TILE; ++i) v[i] = a[i];
        v[TILE] = above;
      }
      SYNC
      if (LANES > 32 && !is_left) continue;
      const T head = v[TILE], product = dot<TILE>(v, a);
      const T rest = LANES == 32 ? __shfl_sync(~0u, product, k) : dot<TILE>(v, v);
      if (rest < LEAST_SQUARE(T) || !is_left) continue;
      const T pivot = -copysign(sqrt(fma(head, head, rest)), head), top = head - pivot;
      const T share = fma(top, above, product) / (pivot * top);
      r[k * WIDTH + lane] = lane == k ? pivot : fma(share, top, above);
      #pragma unroll
      for (int i = 0; i < TILE; ++i) a[i] = fma(share, v[i], a[i]);
    }
  }
  SYNC
}
"""
    + _COMMON
)


# Hundreds of inlined copies of these would take NVRTC a minute.
LONG_FUNCTIONS = "sin cos tan pow log erf erfc lgamma sinh cosh tanh hypot".split()  # noqa: SIM905
CUDA_WITH_CALLS = CUDA + "".join(
    f"template <class... T> FUNCTION auto called_{name}(T... x) {{ return {name}(x...); }}\n"
    f"#define {name} called_{name}\n"
    for function in LONG_FUNCTIONS
    for name in (function, f"{function}f")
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
    + _LEAST_SQUARE
    + r"""
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define INLINE inline __attribute__((always_inline))
#define FUNCTION static
#define ARRAY(T, name, length, offset) T name[length];
#define OWN(i) i
#define EACH(i, length) for (int first = 0; first < (length); first += LANES) { \
  const int used = (length) % LANES && (length) - first < LANES ? (length) % LANES : LANES; \
  _Pragma("omp simd") for (int lane = 0; lane < used; ++lane) { const int i = first + lane;
#define END }}
#define PARTIAL(T, name, s) T name[LANES] = {s, s, s, s, s, s, s, s};
#define ADD(Op, name, value) name[lane] = Op()(name[lane], value);
#define ADD_PRODUCT(name, a, b) name[lane] = fma(a, b, name[lane]);
#define SYNC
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

template <class T> struct Vector { typedef T Type __attribute__((vector_size(32), may_alias)); };

// Both are aligned, and fill an even number of vectors.
template <int LENGTH, class T> INLINE T dot(const T *a, const T *b) {
  typedef typename Vector<T>::Type V;
  const V *x = (const V *)a, *y = (const V *)b;
  V even = {}, odd = {};
  _Pragma("GCC unroll 16") for (int i = 0; i < LENGTH * sizeof(T) / sizeof(V); i += 2)
    even += x[i] * y[i], odd += x[i + 1] * y[i + 1];
  even += odd;
  T sum = 0;
  _Pragma("GCC unroll 4") for (int i = 0; i < sizeof(V) / sizeof(T); i += 2)
    sum += even[i] + even[i + 1];
  return sum;
}

template <int LENGTH, class T> INLINE void add_multiple(T *a, T factor, const T *b) {
  typedef typename Vector<T>::Type V;
  _Pragma("GCC unroll 32") for (int i = 0; i < LENGTH * sizeof(T) / sizeof(V); ++i)
    ((V *)a)[i] += factor * ((const V *)b)[i];
}

// As on a GPU, with tiles that fit the nearest cache.
template <int HEIGHT, int WIDTH, class Matrix, class T>
static void householder(Matrix matrix, T *r, int) {
  const int TILES = (HEIGHT + 127) / 128, TILE = ((HEIGHT + TILES - 1) / TILES + 15) / 16 * 16;
  alignas(64) T a[WIDTH][TILE];
  for (int i = 0; i < WIDTH * WIDTH; ++i) r[i] = 0;
  for (int first = 0; first < HEIGHT; first += TILE) {
    const int used = HEIGHT - first < TILE ? HEIGHT - first : TILE;
    for (int j = 0; j < WIDTH; ++j) {
      _Pragma("omp simd") for (int i = 0; i < used; ++i) a[j][i] = matrix(first + i, j);
      for (int i = used; i < TILE; ++i) a[j][i] = 0;
    }
    for (int k = 0; k < WIDTH; ++k) {
      T *row = r + k * WIDTH, shares[WIDTH];
      for (int j = k; j < WIDTH; ++j) shares[j] = dot<TILE>(a[k], a[j]);
      const T head = row[k], rest = shares[k];
      if (rest < LEAST_SQUARE(T)) continue;
      const T pivot = -copysign(sqrt(fma(head, head, rest)), head), top = head - pivot;
      const T scale = 1 / (pivot * top);
      for (int j = k + 1; j < WIDTH; ++j) {
        const T share = fma(top, row[j], shares[j]) * scale;
        row[j] = fma(share, top, row[j]);
        add_multiple<TILE>(a[j], share, a[k]);
      }
      row[k] = pivot;
    }
  }
}
"""
    + _COMMON
)
