// A linear layer on the few rows of a decoding step. Its time goes to reading the weight, once and in order.
#include "gemm.h"
#include "kernels.h"
#include "parallel.h"

namespace ernie {
namespace {

constexpr int kColumns = 4, kMostRows = kLanes == 16 ? 4 : 2;
constexpr int64_t kLeastTaskBytes = 64 << 10, kTasksPerThread = 4, kBytesAhead = 8 << 10;

template <class T>
struct Product {
  const T *x, *weight;
  T* out;
  int64_t rows, columns, depth;

  // Up to kRows rows times up to kColumns columns. Each sum's order depends on the depth alone.
  template <int kRows>
  void tile(int64_t row, int64_t column) const {
    if constexpr (kRows > 1) {
      if (rows - row < kRows) return tile<kRows - 1>(row, column);
    }
    using F = Factor<T>;
    constexpr int64_t kStep = kLanes * words::kDepth<F>;
    const T* sources[kColumns];
    for (int j = 0; j < kColumns; ++j) sources[j] = weight + std::min(column + j, columns - 1) * depth;
    const T* ahead = sources[0] + std::max<int64_t>(kColumns * depth, kBytesAhead / sizeof(T));
    Vec sums[kRows][kColumns] = {};
    for_words<F>(depth, [&](int64_t d, auto count) {
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j) {
        __builtin_prefetch(ahead + kColumns * d + j * kStep);
        const WordVec right = words::along<F>(sources[j] + d, count);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          sums[i][j] = words::multiply_add<F>(sums[i][j], words::along<F>(x + (row + i) * depth + d, count), right);
        }
      }
    });
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      const Vec totals{reduce_sum(sums[i][0]), reduce_sum(sums[i][1]), reduce_sum(sums[i][2]), reduce_sum(sums[i][3])};
      T* target = out + (row + i) * columns + column;
      column + kColumns <= columns ? store(target, totals, kColumns) : store(target, totals, columns - column);
    }
  }
};

}  // namespace

void linear(const Tensor& x, const Tensor& weight, const Tensor& out) {
  with_float_type(x, [&]<class T> {
    const int64_t columns = weight.sizes[0], depth = weight.sizes[1];
    const Product<T> product{x.data<T>(), weight.data<T>(), out.data<T>(), x.sizes[0], columns, depth};
    const int64_t share = ceil_div(columns, kTasksPerThread * count_threads());
    const int64_t step = round_up(std::max(share, ceil_div(kLeastTaskBytes, depth * sizeof(T))), kColumns);
    parallel_rows(columns, step, [product](int64_t begin, int64_t end) {
      for (int64_t column = begin; column < end; column += kColumns) {
        for (int64_t row = 0; row < product.rows; row += kMostRows) product.template tile<kMostRows>(row, column);
      }
    });
  });
}

}  // namespace ernie
