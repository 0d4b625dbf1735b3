// Matrix products of cache-sized blocks on one thread, summed in fp32.
//
// Operands are made of 32-bit words along the depth: one float, or two bf16 where the processor multiplies those.
// An output element is summed in depth order alone, so it does not depend on the other rows or columns.
#pragma once

#include <memory>
#include <new>
#include <type_traits>

#include "simd.h"

namespace ernie {

// The type in which elements of type T are multiplied.
#ifdef __AVX512BF16__
template <class T>
using Factor = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16, float>;
#else
template <class T>
using Factor = float;
#endif

constexpr int64_t kPanel = 2 * kLanes;
constexpr int kTileRows = kLanes == 16 ? 8 : 6;

// Memory on cache-line bounds that only grows. Its contents are undefined after `reserve`.
template <class T>
class Buffer {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_) {
      memory_.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
      capacity_ = count;
    }
    return data();
  }
  T* data() const { return memory_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<T, Free> memory_;
  int64_t capacity_ = 0;
};

namespace words {

template <class F>
constexpr int64_t kDepth = 4 / sizeof(F);

// One word for each of `count` adjacent columns, from the row at `source` and, for bf16, the row `stride` after it.
template <class F, class T>
inline WordVec across(const T* source, int64_t stride, int64_t depth, int64_t count) {
  WordVec first = WordVec(load(source, count));
  if constexpr (std::is_same_v<F, float>) return first;
  return first >> 16 | (depth > 1 ? WordVec(load(source + stride, count)) : WordVec{});
}

// The words of `depth` adjacent elements, then zeros.
template <class F, class T>
inline WordVec along(const T* source, int64_t depth) {
  if constexpr (std::is_same_v<F, float>) return WordVec(load(source, depth));
  if (depth >= 2 * kLanes) return read<WordVec>(source);
  WordVec part{};
  std::memcpy(&part, source, depth * sizeof(T));
  return part;
}

// Each round interleaves the upper and lower halves of the rows; log2(kLanes) rounds transpose the square.
inline void transpose(WordVec (&rows)[kLanes]) {
#if defined(__GNUC__) && !defined(__clang__)
  const IntVec low = lane_numbers() / 2 + lane_numbers() % 2 * int32_t(kLanes), high = low + int32_t(kLanes / 2);
#pragma GCC unroll 4
  for (int size = 1; size < kLanes; size *= 2) {
    WordVec mixed[kLanes];
#pragma GCC unroll 8
    for (int row = 0; row < kLanes / 2; ++row) {
      mixed[2 * row] = __builtin_shuffle(rows[row], rows[row + kLanes / 2], low);
      mixed[2 * row + 1] = __builtin_shuffle(rows[row], rows[row + kLanes / 2], high);
    }
    std::copy_n(mixed, kLanes, rows);
  }
#else
  WordVec copy[kLanes];
  std::copy_n(rows, kLanes, copy);
  for (int row = 0; row < kLanes; ++row) {
    for (int lane = 0; lane < kLanes; ++lane) rows[row][lane] = copy[lane][row];
  }
#endif
}

template <class F>
inline Vec multiply_add(Vec sum, WordVec left, WordVec right) {
#ifdef __AVX512BF16__
  if constexpr (std::is_same_v<F, BFloat16>) return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
#endif
  return sum + Vec(left) * Vec(right);
}

}  // namespace words

// As `for_vectors`, for the vectors of words that `words::along<F>` takes.
template <class F, class Body>
[[gnu::always_inline, gnu::flatten]] inline void for_words(int64_t depth, Body body) {
  constexpr int64_t kStep = kLanes * words::kDepth<F>;
  int64_t d = 0;
  for (; d + kStep <= depth; d += kStep) body(d, std::integral_constant<int64_t, kStep>{});
  if (d < depth) body(d, depth - d);
}

// The left operand [rows, depth] with factors of type F. It may point into its source, which must then outlive it.
template <class F>
struct Left {
  const char* start = nullptr;
  int64_t rows = 0, row_bytes = 0, word_bytes = 0;
  Buffer<uint32_t> copy;

  // From source[row * stride + d].
  template <class T>
  Left& set(const T* source, int64_t count, int64_t depth, int64_t stride) {
    static_assert(std::is_same_v<F, float> || std::is_same_v<F, T>);
    if (std::is_same_v<F, T> && depth % words::kDepth<F> == 0) return view(source, count, stride * sizeof(T), 4);
    const int64_t width = round_up(ceil_div(depth, words::kDepth<F>), kLanes);
    uint32_t* target = copy.reserve(count * width);
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t word = 0, d = 0; word < width; word += kLanes, d += kLanes * words::kDepth<F>) {
        write(target + row * width + word, words::along<F>(source + row * stride + d, depth - d));
      }
    }
    return view(target, count, 4 * width, 4);
  }

  // From source[d * stride + row].
  template <class T>
  Left& set_transposed(const T* source, int64_t count, int64_t depth, int64_t stride) {
    static_assert(std::is_same_v<F, float> || std::is_same_v<F, T>);
    const int64_t width = (ceil_div(count, kLanes) | 1) * kLanes;  // An odd stride spreads over the cache's sets.
    uint32_t* target = copy.reserve(ceil_div(depth, words::kDepth<F>) * width);
    for (int64_t word = 0, d = 0; d < depth; ++word, d += words::kDepth<F>) {
      for (int64_t row = 0; row < count; row += kLanes) {
        write(target + word * width + row, words::across<F>(source + d * stride + row, stride, depth - d, count - row));
      }
    }
    return view(target, count, 4, 4 * width);
  }

  // From words that are already in place, `row_step` and `word_step` bytes apart.
  Left& view(const void* source, int64_t count, int64_t row_step, int64_t word_step) {
    start = static_cast<const char*>(source), rows = count, row_bytes = row_step, word_bytes = word_step;
    return *this;
  }
};

// The right operand [depth, columns] with factors of type F, copied into panels of [words, kPanel].
template <class F>
struct Right {
  int64_t words = 0, columns = 0;
  Buffer<uint32_t> panels;

  // From source[d * stride + column].
  template <class T>
  Right& set(const T* source, int64_t depth, int64_t count, int64_t stride) {
    reserve<T>(depth, count);
    for (int64_t word = 0, d = 0; d < depth; ++word, d += words::kDepth<F>) {
      for (int64_t column = 0; column < round_up(count, kPanel); column += kLanes) {
        write(at(word, column), words::across<F>(source + d * stride + column, stride, depth - d, count - column));
      }
    }
    return *this;
  }

  // From source[column * stride + d], as a linear layer stores its weight.
  template <class T>
  Right& set_transposed(const T* source, int64_t depth, int64_t count, int64_t stride) {
    reserve<T>(depth, count);
    for (int64_t column = 0; column < round_up(count, kPanel); column += kLanes) {
      for (int64_t word = 0, d = 0; word < words; word += kLanes, d += kLanes * words::kDepth<F>) {
        WordVec square[kLanes];
        for (int64_t i = 0; i < kLanes; ++i) {
          square[i] = column + i < count ? words::along<F>(source + (column + i) * stride + d, depth - d) : WordVec{};
        }
        words::transpose(square);
        for (int64_t i = 0; i < std::min(kLanes, words - word); ++i) write(at(word + i, column), square[i]);
      }
    }
    return *this;
  }

  uint32_t* at(int64_t word, int64_t column) const {
    return panels.data() + (column / kPanel * words + word) * kPanel + column % kPanel;
  }

 private:
  template <class T>
  void reserve(int64_t depth, int64_t count) {
    static_assert(std::is_same_v<F, float> || std::is_same_v<F, T>);
    words = ceil_div(depth, words::kDepth<F>), columns = count;
    panels.reserve(words * round_up(count, kPanel));
  }
};

// Up to kRows rows of one panel, summed in registers. Inlined into a large caller, GCC keeps some sums on the stack.
template <int kRows, class F, class Sink>
[[gnu::noinline]] void multiply_tile(const Left<F>& left, const Right<F>& right, int64_t row, int64_t column,
                                     Sink& sink) {
  if constexpr (kRows > 1) {
    if (left.rows - row < kRows) return multiply_tile<kRows - 1>(left, right, row, column, sink);
  }
  Vec sums[kRows][2] = {};
  const int64_t row_bytes = left.row_bytes, word_bytes = left.word_bytes;
  const char* factors = left.start + row * row_bytes;
  const uint32_t* panel = right.at(0, column);
  for (int64_t word = right.words; word > 0; --word, factors += word_bytes, panel += kPanel) {
    const WordVec low = read<WordVec>(panel), high = read<WordVec>(panel + kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const WordVec factor = WordVec{} + read<uint32_t>(factors + i * row_bytes);
      sums[i][0] = words::multiply_add<F>(sums[i][0], factor, low);
      sums[i][1] = words::multiply_add<F>(sums[i][1], factor, high);
    }
  }
  const int64_t rest = right.columns - column;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    sink(row + i, column, sums[i][0], rest);
    if (rest > kLanes) sink(row + i, column + kLanes, sums[i][1], rest - kLanes);
  }
}

// Calls `sink(row, column, sums, count)` for each vector of left x right, with `count` as `store` takes it.
// The caller keeps the operands small enough for the L2 cache. Inlined, the inner loop would run short of registers.
template <class F, class Sink>
[[gnu::noinline]] void multiply(const Left<F>& left, const Right<F>& right, Sink sink) {
  for (int64_t column = 0; column < right.columns; column += kPanel) {
    for (int64_t row = 0; row < left.rows; row += kTileRows) multiply_tile<kTileRows>(left, right, row, column, sink);
  }
}

// A sink that writes the product to target[row * stride + column].
template <class T>
auto assign_to(T* target, int64_t stride) {
  return [=](int64_t row, int64_t column, Vec sums, int64_t count) {
    store(target + row * stride + column, sums, count);
  };
}

// A sink that adds the product to target[row * stride + column].
inline auto add_to(float* target, int64_t stride) {
  return [=](int64_t row, int64_t column, Vec sums, int64_t count) {
    float* place = target + row * stride + column;
    store(place, load(place, count) + sums, count);
  };
}

}  // namespace ernie
