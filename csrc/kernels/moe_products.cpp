// The experts' grouped matrix products. FP8 operands are dequantised, which is exact, and multiplied as bf16.
#include "gemm_unpacked.h"
#include "moe_rows.h"
#include "prefetch.h"

namespace ernie {
namespace {

// A task takes this many rows, which stay in the L2 cache. It is a multiple of kBlock, as 128x1 scales need.
constexpr int64_t kChunk = 256;
// With this few rows, as in generation, an expert's weights are multiplied where they lie.
constexpr int64_t kFewRows = 2 * kTileRows;

template <class Body>
void with_factor_type(const Operand& operand, Body&& body) {
  if (operand.second || operand.first.holds<BFloat16>()) return body.template operator()<Factor<BFloat16>>();
  body.template operator()<float>();
}

// The number of an expert's rows in the chunk that begins at row `begin`.
int64_t chunk_rows(const Layout& layout, int64_t expert, int64_t begin) {
  return std::min(kChunk, layout.offsets[expert + 1] - begin);
}

// Each chunk's expert and first row.
std::vector<std::pair<int64_t, int64_t>> list_chunks(const Layout& layout) {
  std::vector<std::pair<int64_t, int64_t>> chunks;
  for (int64_t expert = 0; expert < layout.experts; ++expert) {
    for (int64_t row = layout.offsets[expert]; row < layout.offsets[expert + 1]; row += kChunk) {
      chunks.emplace_back(expert, row);
    }
  }
  return chunks;
}

// One side of a product: rows of `length` elements, stored either in the layout's order or once per token.
struct Side {
  Rows rows;
  int64_t length;
  bool by_token;

  Side(const Operand& operand, bool tokens)
      : rows(operand), length(rows.width * (operand.first.sizes.size() == 3 ? 2 : 1)), by_token(tokens) {}

  int64_t start(const Layout& layout, int64_t row) const { return (by_token ? layout.token(row) : row) * length; }

  // Columns [first, first + columns) of the layout's rows [begin, begin + count), side by side.
  template <class F>
  F* gather(const Layout& layout, int64_t begin, int64_t count, int64_t first, int64_t columns,
            Buffer<F>& buffer) const {
    F* target = buffer.reserve(kChunk * columns);
    for (int64_t i = 0; i < count; ++i) rows.read(start(layout, begin + i) + first, columns, target + i * columns);
    return target;
  }

  // Asks for what `gather` will read.
  void prefetch(const Layout& layout, int64_t begin, int64_t count, int64_t first, int64_t columns,
                Prefetcher& prefetcher) const {
    for (int64_t i = 0; i < count; ++i) prefetcher.add(rows.bytes(start(layout, begin + i) + first, columns));
  }
};

// Weights [experts, columns, depth], contiguous along either of the last two axes.
class Weights {
 public:
  const int64_t columns, depth;

  Weights(const Operand& operand, int64_t column_part, int64_t depth_part)
      : columns(operand.first.sizes[1]), depth(operand.first.sizes[2]), operand_(operand),
        column_blocks_{column_part}, depth_blocks_{depth_part} {}

  bool is_dense_in_depth() const { return operand_.first.strides[2] == 1; }

  // Calls `body(matrix)` with the expert's values. FP8 is dequantised into `buffer`.
  template <class F, class Body>
  void with_matrix(int64_t expert, Buffer<F>& buffer, Body body) const {
    if (operand_.second) return body(dequantize(expert, buffer.reserve(columns * depth)));
    with_float_type(operand_.first, [&]<class T> {
      if constexpr (std::is_same_v<F, float> || std::is_same_v<F, T>) {
        body(operand_.first.data<T>() + expert * columns * depth);
      }
    });
  }

  template <class F>
  void pack(int64_t expert, Right<F>& right, Buffer<F>& buffer) const {
    with_matrix(expert, buffer, [&](const auto* matrix) {
      if (is_dense_in_depth()) return void(right.set_transposed(matrix, depth, columns, depth));
      right.set(matrix, depth, columns, operand_.first.strides[2]);
    });
  }

 private:
  template <class F>
  const F* dequantize(int64_t expert, F* target) const {
    const Fp8* codes = operand_.first.data<Fp8>() + expert * columns * depth;
    const Tensor& scales = *operand_.second;
    const float* first_scale = scales.data<float>() + expert * scales.strides[0];
    for (int64_t top = 0; top < columns; top += column_blocks_.rest(top)) {
      for (int64_t left = 0; left < depth; left += depth_blocks_.rest(left)) {
        const float scale = first_scale[column_blocks_.index(top) * scales.strides[1] +
                                        depth_blocks_.index(left) * scales.strides[2]];
        const int64_t bottom = top + column_blocks_.rest(top), count = depth_blocks_.rest(left);
        for (int64_t at = top * depth + left; at < bottom * depth; at += depth) {
          fp8::dequantize(codes + at, scale, target + at, count);
        }
      }
    }
    return target;
  }

  const Operand& operand_;
  fp8::Blocks column_blocks_, depth_blocks_;
};

// Calls `finish(row, sums, spare)` for each row of the layout with its product with its expert's weights, whose
// columns come in parts of `column_part`. `sums` may be overwritten; `spare` has room for twice as many floats.
// `finish` touches that row of each of `touched`.
template <class Finish>
void for_each_product(const Operand& rows, bool by_token, const Operand& matrices, int64_t column_part,
                      const Layout& layout, const std::vector<Side>& touched, Finish finish) {
  const Side side(rows, by_token);
  const Weights weights(matrices, column_part, side.rows.width);
  const Rows all_weights(matrices);
  const auto tasks = list_chunks(layout);
  const int64_t columns = weights.columns, depth = weights.depth;
  auto prefetch = [&](int64_t begin, int64_t count, int64_t expert, int64_t next, Prefetcher& prefetcher) {
    for (const Side& other : touched) prefetcher.add(other.rows.bytes(begin * other.length, count * other.length));
    if (next < 0) return;
    const auto [next_expert, row] = tasks[next];
    side.prefetch(layout, row, chunk_rows(layout, next_expert, row), 0, depth, prefetcher);
    if (next_expert != expert) prefetcher.add(all_weights.bytes(next_expert * columns * depth, columns * depth));
  };
  with_factor_type(rows, [&]<class F> {
    struct Scratch {
      int64_t packed_expert = -1;
      Left<F> left;
      Right<F> right;
      Buffer<F> gathered, dequantized;
      Buffer<float> sums;
      Prefetcher prefetcher;
    };
    parallel_with_next<Scratch>(tasks.size(), [&](int64_t task, int64_t next, Scratch& scratch) {
      const auto [expert, begin] = tasks[task];
      const int64_t count = chunk_rows(layout, expert, begin);
      scratch.left.set(side.gather(layout, begin, count, 0, depth, scratch.gathered), count, depth, depth);
      float* sums = scratch.sums.reserve((kChunk + 2) * columns);
      if (count <= kFewRows && weights.is_dense_in_depth()) {
        weights.with_matrix(expert, scratch.dequantized, [&](const auto* matrix) {
          multiply_unpacked(scratch.left, matrix, depth, columns, assign_to(sums, columns));
        });
      } else {
        if (scratch.packed_expert != expert) weights.pack(expert, scratch.right, scratch.dequantized);
        scratch.packed_expert = expert;
        prefetch(begin, count, expert, next, scratch.prefetcher);
        scratch.prefetcher.multiply(scratch.left, scratch.right, assign_to(sums, columns));
      }
      for (int64_t i = 0; i < count; ++i) finish(begin + i, sums + i * columns, sums + kChunk * columns);
    });
  });
}

// Rounds values [rows, columns] to FP8 with a scale for each 128x1 block.
template <class F>
void round_columns(F* values, int64_t rows, int64_t columns) {
  for (int64_t top = 0; top < rows; top += kBlock) {
    const int64_t end = std::min(rows, top + kBlock) * columns;
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int64_t begin = top * columns + column, count = columns - column;
      Vec largest{};
      for (int64_t at = begin; at < end; at += columns) {
        largest = fp8::larger_magnitude(largest, load(values + at, count));
      }
      const Vec scale = fp8::scale_for(largest), inverse = 1.0f / scale;
      for (int64_t at = begin; at < end; at += columns) {
        store(values + at, fp8::round(load(values + at, count) * inverse) * scale, count);
      }
    }
  }
}

// The part of one expert's weight gradient [rows, columns] that a task owns.
struct Square {
  int64_t expert, top, first, height, width, corner;

  static int64_t count(int64_t rows, int64_t columns) { return ceil_div(rows, kChunk) * ceil_div(columns, kChunk); }

  Square(int64_t task, int64_t rows, int64_t columns)
      : expert(task / count(rows, columns)),
        top(task % count(rows, columns) / ceil_div(columns, kChunk) * kChunk),
        first(task % ceil_div(columns, kChunk) * kChunk),
        height(std::min(kChunk, rows - top)),
        width(std::min(kChunk, columns - first)),
        corner((expert * rows + top) * columns + first) {}
};

// result[expert] is, or is increased by, left^T right over that expert's rows.
template <class F>
void weight_gradient(const Side& left, const Side& right, const Layout& layout, const Tensor& result, bool accumulate) {
  struct Scratch {
    Left<F> left;
    Right<F> right;
    Buffer<F> gathered;
    Buffer<float> sums;
    Prefetcher prefetcher;
  };
  const Rows target(result);
  float* totals = accumulate ? result.data<float>() : nullptr;
  auto prefetch_rows = [&](const Square& square, int64_t begin, Prefetcher& prefetcher) {
    const int64_t count = chunk_rows(layout, square.expert, begin);
    left.prefetch(layout, begin, count, square.top, square.height, prefetcher);
    right.prefetch(layout, begin, count, square.first, square.width, prefetcher);
  };
  auto prefetch_task = [&](const Square& square, Prefetcher& prefetcher) {
    prefetch_rows(square, layout.offsets[square.expert], prefetcher);
    for (int64_t row = 0; row < square.height; ++row) {
      prefetcher.add(target.bytes(square.corner + row * right.length, square.width));
    }
  };
  const int64_t tasks = layout.experts * Square::count(left.length, right.length);
  parallel_with_next<Scratch>(tasks, [&](int64_t task, int64_t next, Scratch& scratch) {
    const Square square(task, left.length, right.length);
    const int64_t height = square.height, width = square.width, end = layout.offsets[square.expert + 1];
    float* sums = accumulate ? totals + square.corner : scratch.sums.reserve(height * width);
    if (!accumulate) std::fill_n(sums, height * width, 0.0f);
    for (int64_t begin = layout.offsets[square.expert]; begin < end; begin += kChunk) {
      const int64_t count = chunk_rows(layout, square.expert, begin);
      auto gather = [&](const Side& side, int64_t column, int64_t columns) {
        F* values = side.gather(layout, begin, count, column, columns, scratch.gathered);
        if (side.rows.is_fp8()) round_columns(values, count, columns);
        return values;
      };
      scratch.left.set_transposed(gather(left, square.top, height), height, count, height);
      scratch.right.set(gather(right, square.first, width), count, width, width);
      if (begin + count < end) {
        prefetch_rows(square, begin + count, scratch.prefetcher);
      } else if (next >= 0) {
        prefetch_task(Square(next, left.length, right.length), scratch.prefetcher);
      }
      scratch.prefetcher.multiply(scratch.left, scratch.right, add_to(sums, accumulate ? right.length : width));
    }
    for (int64_t row = 0; row < height && !accumulate; ++row) {
      target.write(square.corner + row * right.length, width, sums + row * width);
    }
  });
}

}  // namespace

void project_up(const Operand& inputs, const Operand& gate_up, const Tensor& routing_weights,
                const LayoutTensors& tensors, const std::optional<Operand>& hidden_out,
                const Operand& activations_out) {
  const Layout layout(tensors);
  const Rows activations(activations_out);
  const std::optional<Rows> hidden(hidden_out);
  const float* routing = routing_weights.data<float>();
  const int64_t width = activations.width;
  std::vector<Side> touched{{activations_out, false}};
  if (hidden) touched.emplace_back(*hidden_out, false);
  for_each_product(inputs, true, gate_up, width, layout, touched, [&](int64_t row, float* sums, float*) {
    if (hidden) hidden->write(row * 2 * width, 2 * width, sums);
    const float weight = routing[layout.slots[row]];
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec gate = load(sums + i, width - i), up = load(sums + width + i, width - i);
      store(sums + i, gate * sigmoid(gate) * up * weight, width - i);
    }
    activations.write(row * width, width, sums);
  });
}

void project(const Operand& rows, const Operand& weights, const LayoutTensors& tensors, const Tensor& result) {
  const Rows target(result);
  for_each_product(rows, false, weights, target.width, Layout(tensors), {{{result, std::nullopt}, false}},
                   [&](int64_t row, float* sums, float*) { target.write(row * target.width, target.width, sums); });
}

void project_back(const Operand& grads, const Operand& down, const Operand& hidden_in, const Tensor& routing_weights,
                  const LayoutTensors& tensors, const Operand& grad_hidden_out, const Operand& activations_out,
                  const Tensor& grad_routing_out) {
  const Layout layout(tensors);
  const Rows hidden(hidden_in), grad_hidden(grad_hidden_out), activations(activations_out);
  const float* routing = routing_weights.data<float>();
  float* grad_routing = grad_routing_out.data<float>();
  const int64_t width = hidden.width;
  const std::vector<Side> touched{{hidden_in, false}, {grad_hidden_out, false}, {activations_out, false}};
  for_each_product(grads, true, down, width, layout, touched, [&](int64_t row, float* sums, float* halves) {
    hidden.read(row * 2 * width, 2 * width, halves);
    const float weight = routing[layout.slots[row]];
    Vec grad_weight{};
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t count = width - i;
      const Vec gate = load(halves + i, count), up = load(halves + width + i, count), grad = load(sums + i, count);
      const Vec open = sigmoid(gate), silu = gate * open;
      grad_weight += grad * (silu * up);
      store(halves + i, grad * weight * up * (open + silu * (1.0f - open)), count);
      store(halves + width + i, grad * weight * silu, count);
      store(sums + i, silu * up * weight, count);
    }
    grad_routing[layout.slots[row]] = reduce_sum(grad_weight);
    grad_hidden.write(row * 2 * width, 2 * width, halves);
    activations.write(row * width, width, sums);
  });
}

void weight_gradients(const Operand& inputs, const Operand& grads, const Operand& grad_hidden,
                      const Operand& activations, const LayoutTensors& tensors,
                      const MaybeTensor& grad_gate_up, const MaybeTensor& grad_down, bool accumulate) {
  const Layout layout(tensors);
  with_factor_type(inputs, [&]<class F> {
    if (grad_gate_up) weight_gradient<F>({grad_hidden, false}, {inputs, true}, layout, *grad_gate_up, accumulate);
    if (grad_down) weight_gradient<F>({grads, true}, {activations, false}, layout, *grad_down, accumulate);
  });
}

}  // namespace ernie
