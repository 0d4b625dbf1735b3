// The experts' kernels that multiply nothing: the sort, the sum over each token's rows, and the FP8 casts.
#include <functional>
#include <numeric>

#include "gemm.h"
#include "moe_rows.h"
#include "parallel.h"

namespace ernie {
namespace {

constexpr int64_t kTaskRows = 128, kTokensAhead = 4;

// Calls `body(slot, expert)` in order for each id in [0, experts).
template <class Body>
void for_each_id(const Tensor& ids, int64_t experts, Body body) {
  int64_t slots = 1;
  for (int64_t size : ids.sizes) slots *= size;
  auto visit = [&](const auto* id) {
    for (int64_t slot = 0; slot < slots; ++slot) {
      if (id[slot] >= 0 && id[slot] < experts) body(slot, id[slot]);
    }
  };
  ids.holds<int32_t>() ? visit(ids.data<int32_t>()) : visit(ids.data<int64_t>());
}

}  // namespace

void count(const Tensor& ids, const Tensor& result) {
  int64_t* counts = result.data<int64_t>();
  std::fill_n(counts, result.sizes[0], 0);
  for_each_id(ids, result.sizes[0], [&](int64_t, int64_t expert) { ++counts[expert]; });
}

void sort(const Tensor& ids, const LayoutTensors& tensors) {
  const Layout layout(tensors);
  std::fill_n(layout.offsets, layout.experts + 1, 0);
  std::fill_n(layout.rows, ids.sizes[0] * ids.sizes[1], -1);
  for_each_id(ids, layout.experts, [&](int64_t, int64_t expert) { ++layout.offsets[expert + 1]; });
  std::partial_sum(layout.offsets, layout.offsets + layout.experts + 1, layout.offsets);
  if (layout.offsets[layout.experts] > std::get<0>(tensors).sizes[0]) {
    throw std::invalid_argument("more expert ids are in range than max_choices");
  }
  std::vector<int32_t> next(layout.offsets, layout.offsets + layout.experts);
  for_each_id(ids, layout.experts, [&](int64_t slot, int64_t expert) {
    layout.rows[slot] = next[expert];
    layout.slots[next[expert]++] = slot;
  });
}

void combine(const Tensor& rows, const LayoutTensors& tensors, const Tensor& result) {
  const Layout layout(tensors);
  const int64_t size = result.sizes[1];
  with_float_type(result, [&]<class T> {
    const T* source = rows.data<T>();
    T* target = result.data<T>();
    parallel_rows(result.sizes[0], kTaskRows, [=](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const int32_t* chosen = layout.rows + token * layout.top_k;
        const int32_t* ahead = layout.rows + std::min(token + kTokensAhead, end - 1) * layout.top_k;
        for (int64_t i = 0; i < size; i += kLanes) {
          Vec sum{};
          for (int64_t choice = 0; choice < layout.top_k; ++choice) {
            __builtin_prefetch(source + std::max(ahead[choice], 0) * size + i);
            if (chosen[choice] >= 0) sum += load(source + chosen[choice] * size + i, size - i);
          }
          store(target + token * size + i, sum, size - i);
        }
      }
    });
  });
}

void convert_rows(const Operand& from, const Operand& to) {
  const Rows source(from), target(to);
  const auto& sizes = from.first.sizes;
  const int64_t rows = std::accumulate(sizes.begin(), sizes.end() - 1, int64_t{1}, std::multiplies());
  parallel_for<Buffer<float>>(ceil_div(rows, kTaskRows), [&](int64_t task, Buffer<float>& buffer) {
    float* values = buffer.reserve(source.width);
    for (int64_t row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) {
      source.read(row * source.width, source.width, values);
      target.write(row * source.width, source.width, values);
    }
  });
}

void quantize_weights(const Tensor& weights, int64_t parts, const Tensor& values, const Tensor& scales,
                      const Tensor& transposed) {
  const int64_t rows = weights.sizes[1], columns = weights.sizes[2];
  const fp8::Blocks blocks{rows / parts};
  with_float_type(weights, [&]<class T> {
    const T* source = weights.data<T>();
    Fp8 *codes = values.data<Fp8>(), *flipped = transposed.data<Fp8>();
    float* all_scales = scales.data<float>();
    parallel_rows(weights.sizes[0], 1, [&](int64_t expert, int64_t) {
      float* scale = all_scales + expert * scales.strides[0];
      for (int64_t top = 0; top < rows; top += blocks.rest(top)) {
        for (int64_t left = 0; left < columns; left += kBlock, ++scale) {
          const int64_t height = blocks.rest(top), width = std::min(kBlock, columns - left), stride = columns;
          const int64_t corner = (expert * rows + top) * columns + left;
          *scale = fp8::block_scale(source + corner, height, width, stride);
          for (int64_t at = corner; at < corner + height * stride; at += stride) {
            fp8::quantize(source + at, *scale, codes + at, width);
          }
          for (int64_t column = 0; column < width; ++column) {
            const Fp8* from = codes + corner + column;
            Fp8* to = flipped + (expert * columns + left + column) * rows + top;
            for (int64_t row = 0; row < height; ++row) to[row] = from[row * stride];
          }
        }
      }
    });
  });
}

}  // namespace ernie
