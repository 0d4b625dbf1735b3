// Vectors of floats at the width of the instruction set, and the 16-bit types that load into them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __AVX2__
// GCC 12 warns about the deliberately undefined values inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace ernie {

#if defined(__AVX512F__)
constexpr int64_t kLanes = 16;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8;
#else
constexpr int64_t kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t WordVec __attribute__((vector_size(4 * kLanes)));
typedef uint16_t ShortVec __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// A value of type V from an address of any alignment.
template <class V>
inline V read(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
inline void write(void* target, V value) {
  std::memcpy(target, &value, sizeof value);
}

inline Vec splat(float value) { return value - Vec{}; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
inline Vec abs(Vec a) { return Vec(WordVec(a) & 0x7fffffffu); }

// 0, 1, 2, ...
inline IntVec lane_numbers() {
  IntVec numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

inline WordVec widen(ShortVec shorts) {
#if defined(__AVX512F__)
  return WordVec(_mm512_cvtepu16_epi32(__m256i(shorts)));
#elif defined(__AVX2__)
  return WordVec(_mm256_cvtepu16_epi32(__m128i(shorts)));
#else
  return __builtin_convertvector(shorts, WordVec);
#endif
}

inline Vec load(const float* source) { return read<Vec>(source); }
inline Vec load(const BFloat16* source) { return Vec(widen(read<ShortVec>(source)) << 16); }
inline Vec load(const Half* source) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(source));
#else
  Vec value;
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = read<_Float16>(source + lane);
  return value;
#endif
}

// Narrowing rounds to nearest even.
inline void store(float* target, Vec value) { write(target, value); }
inline void store(BFloat16* target, Vec value) {
#ifdef __AVX512BF16__
  write(target, _mm512_cvtneps_pbh(value));
#else
  WordVec bits = WordVec(value), rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  write(target, __builtin_convertvector(value == value ? rounded : WordVec{} + 0x7fc0u, ShortVec));
#endif
}
inline void store(Half* target, Vec value) {
#if defined(__AVX512F__)
  write(target, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  for (int lane = 0; lane < kLanes; ++lane) write(target + lane, _Float16(value[lane]));
#endif
}

// Touches only the first `count` elements (all lanes, if there are more). The other lanes hold `fill`.
template <class T>
inline Vec load(const T* source, int64_t count, float fill = 0) {
  if (count >= kLanes) [[likely]] return load(source);
  T part[kLanes] = {};
  if (count > 0) std::memcpy(part, source, count * sizeof(T));
  return lane_numbers() < int32_t(count) ? load(part) : splat(fill);
}

template <class T>
inline void store(T* target, Vec value, int64_t count) {
  if (count >= kLanes) [[likely]] return store(target, value);
  T part[kLanes];
  store(part, value);
  if (count > 0) std::memcpy(target, part, count * sizeof(T));
}

// Calls `body(column, count)` for each vector of a row. All but the last see a constant count, and so test nothing.
template <class Body>
[[gnu::always_inline, gnu::flatten]] inline void for_vectors(int64_t width, Body body) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) body(column, std::integral_constant<int64_t, kLanes>{});
  if (column < width) body(column, width - column);
}

// Copies `count` elements from one float type to another.
template <class From, class To>
inline void convert(const From* source, To* target, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(target + i, load(source + i, count - i), count - i);
}

inline float reduce_sum(Vec value) {
#ifdef __AVX512F__
  return _mm512_reduce_add_ps(value);
#else
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += value[lane];
  return sum;
#endif
}

// Lane n of the result is lane `lanes[n]` of `low` and `high` end to end.
inline Vec pick(Vec low, Vec high, IntVec lanes) {
#ifdef __clang__
  Vec picked;
  for (int lane = 0; lane < kLanes; ++lane) picked[lane] = (lanes[lane] < kLanes ? low : high)[lanes[lane] % kLanes];
  return picked;
#else
  return __builtin_shuffle(low, high, lanes);
#endif
}

// Lane n is the sum of `values[n]`, which are used up. Each round adds neighbouring lanes, and so halves the vectors.
[[gnu::always_inline]] inline Vec reduce_each(Vec (&values)[kLanes]) {
  const IntVec even = lane_numbers() * 2, odd = even + 1;
#pragma GCC unroll 4
  for (int count = kLanes / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) {
      values[i] = pick(values[2 * i], values[2 * i + 1], even) + pick(values[2 * i], values[2 * i + 1], odd);
    }
  }
  return values[0];
}

inline float reduce_max(Vec value) {
#ifdef __AVX512F__
  return _mm512_reduce_max_ps(value);
#else
  float most = value[0];
  for (int lane = 1; lane < kLanes; ++lane) most = std::max(most, value[lane]);
  return most;
#endif
}

constexpr float kLog2E = 1.4426950408889634f;

// 2^x to about 2e-7. It is exactly 0 below -125 (so never subnormal), at most 2^127, and NaN for NaN.
inline Vec exp2(Vec x) {
  const auto near_zero = [](Vec fraction) {
    Vec power = splat(1.32764719e-3f);
    for (float term : {9.67554133e-3f, 5.55071327e-2f, 2.40221197e-1f, 6.93146967e-1f, 1.0f}) {
      power = power * fraction + term;
    }
    return power;
  };
#ifdef __AVX512DQ__
  Vec bounded = min(splat(127.0f), x), fraction = _mm512_reduce_ps(bounded, _MM_FROUND_NO_EXC);
  __mmask16 normal = _mm512_cmp_ps_mask(x, splat(-125.0f), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(normal, near_zero(fraction), bounded - fraction);
#else
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits.
  Vec bounded = min(splat(127.0f), max(splat(-125.0f), x));
  Vec shifted = bounded + kRounder, fraction = bounded - (shifted - kRounder);
  return x < -125.0f ? Vec{} : near_zero(fraction) * Vec((WordVec(shifted) + 127u) << 23);
#endif
}

inline Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp2(x * -kLog2E)); }

}  // namespace ernie
