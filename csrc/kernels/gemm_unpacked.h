// The products of gemm.h for so few rows that a packed copy of the right operand would not pay.
#pragma once

#include "gemm.h"

namespace ernie {

// Copies what there is of kLanes rows of `width` elements to `target`, with zeros for the rest.
template <class T>
[[gnu::noinline]] const T* pad_square(const T* source, int64_t stride, int64_t rows, int64_t columns, int64_t width,
                                      T* target) {
  std::fill_n(target, kLanes * width, T{});
  for (int64_t row = 0; row < std::min(rows, kLanes); ++row) {
    std::copy_n(source + row * stride, std::min(columns, width), target + row * width);
  }
  return target;
}

// Up to kRows rows times the kLanes columns from `column`, which begin at `source`. Each square of those is
// transposed and used at once.
template <int kRows, class F, class T, class Sink>
[[gnu::noinline]] void multiply_unpacked_tile(const Left<F>& left, const T* source, int64_t depth, int64_t columns,
                                              int64_t row, int64_t column, Sink& sink) {
  if constexpr (kRows > 1) {
    if (left.rows - row < kRows) {
      return multiply_unpacked_tile<kRows - 1>(left, source, depth, columns, row, column, sink);
    }
  }
  constexpr int64_t kStep = kLanes * words::kDepth<F>;
  Vec sums[kRows] = {};
  const char* factors = left.start + row * left.row_bytes;
  for (int64_t d = 0; d < depth; d += kStep) {
    T padded[kLanes * kStep];
    const bool whole = column + kLanes <= columns && d + kStep <= depth;
    const T* corner = whole ? source + d : pad_square(source + d, depth, columns - column, depth - d, kStep, padded);
    WordVec square[kLanes];
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) {
      __builtin_prefetch(source + kLanes * (depth + d) + i * kStep);  // The next columns, in the order of memory.
      square[i] = words::along<F>(corner + i * (whole ? depth : kStep), kStep);
    }
    words::transpose(square);
    auto add = [&](int64_t word) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const WordVec factor = WordVec{} + read<uint32_t>(factors + i * left.row_bytes);
        sums[i] = words::multiply_add<F>(sums[i], factor, square[word]);
      }
      factors += left.word_bytes;
    };
    if (kRows <= 2 && whole) {  // Unrolled, the square stays in registers.
#pragma GCC unroll 16
      for (int64_t word = 0; word < kLanes; ++word) add(word);
    } else {
      const int64_t count = std::min(kLanes, ceil_div(depth - d, words::kDepth<F>));
#pragma GCC unroll 1
      for (int64_t word = 0; word < count; ++word) add(word);
    }
  }
  for (int i = 0; i < kRows; ++i) sink(row + i, column, sums[i], columns - column);
}

// As `multiply` by source[column * depth + d], to the bit.
template <class F, class T, class Sink>
void multiply_unpacked(const Left<F>& left, const T* source, int64_t depth, int64_t columns, Sink sink) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t row = 0; row < left.rows; row += kTileRows) {
      multiply_unpacked_tile<kTileRows>(left, source + column * depth, depth, columns, row, column, sink);
    }
  }
}

}  // namespace ernie
