// RMSNorm, Uni-RoPE and SwiGLU. Tensors are contiguous and not empty, unless a comment says otherwise.
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "kernels.h"
#include "parallel.h"

namespace ernie {
namespace {

int64_t count_rows(const Tensor& tensor) {
  return std::accumulate(tensor.sizes.begin(), tensor.sizes.end() - 1, int64_t{1}, std::multiplies{});
}

// Enough rows that a task outweighs handing it out.
int64_t rows_per_task(int64_t width) { return std::max<int64_t>(16, 32768 / width); }

std::vector<float> to_floats(const Tensor& vector) {
  std::vector<float> floats(vector.sizes[0]);
  with_float_type(vector, [&]<class T> { convert(vector.data<T>(), floats.data(), vector.sizes[0]); });
  return floats;
}

// Calls `body<T, S>()` with the type T of `narrow`, and the type S of `stream`, which is T or float.
template <class Body>
void with_stream_type(const Tensor& narrow, const Tensor& stream, Body&& body) {
  with_float_type(narrow, [&]<class T> {
    stream.holds<float>() ? body.template operator()<T, float>() : body.template operator()<T, T>();
  });
}

// A sum of products in two halves that take turns, so that no addition waits for the one before it.
struct Dot {
  Vec next{}, last{};

  void add(Vec a, Vec b) { next = std::exchange(last, next + a * b); }
  float total() const { return reduce_sum(next + last); }
};

template <class S, class T>
void normalize_row(const S* x, const float* gains, T* normed, int64_t width, float eps) {
  Dot squares;
  for_vectors(width, [&](int64_t i, auto count) {
    const Vec value = load(x + i, count);
    squares.add(value, value);
  });
  const float scale = 1 / std::sqrt(squares.total() / width + eps);
  for_vectors(width, [&](int64_t i, auto count) {
    store(normed + i, load(x + i, count) * scale * load(gains + i, count), count);
  });
}

// Writes the gradient of x, plus `extra` if there is one, and adds that of the gains to `share`.
template <class T, class S>
void normalize_row_backward(const T* grad, const S* extra, const S* x, const float* gains, S* grad_x, float* share,
                            int64_t width, float eps) {
  Dot squares, overlap;
  for_vectors(width, [&](int64_t i, auto count) {
    const Vec value = load(x + i, count);
    squares.add(value, value);
    overlap.add(value, load(grad + i, count) * load(gains + i, count));
  });
  const float scale = 1 / std::sqrt(squares.total() / width + eps), along = overlap.total() * scale / width;
  for_vectors(width, [&](int64_t i, auto count) {
    const Vec unit = load(x + i, count) * scale, pull = load(grad + i, count);
    const Vec result = (pull * load(gains + i, count) - unit * along) * scale;
    store(share + i, load(share + i, count) + pull * unit, count);
    store(grad_x + i, extra ? result + load(extra + i, count) : result, count);
  });
}

}  // namespace

void rms_norm_forward(const Tensor& x, const MaybeTensor& residual, const Tensor& weight, const Tensor& normed,
                      const MaybeTensor& total, float eps) {
  const std::vector<float> gains = to_floats(weight);
  const int64_t width = gains.size();
  const Tensor& wider = residual ? *residual : x;
  with_stream_type(x, wider, [&]<class T, class S> {
    const T* input = x.data<T>();
    const S* stream = wider.data<S>();
    S* sums = total ? total->data<S>() : nullptr;
    T* output = normed.data<T>();
    parallel_rows(count_rows(x), rows_per_task(width), [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * width; at < end * width; at += width) {
        if (sums) {
          for_vectors(width, [=](int64_t i, auto count) {
            store(sums + at + i, load(input + at + i, count) + load(stream + at + i, count), count);
          });
        }
        normalize_row((sums ? sums : stream) + at, gains.data(), output + at, width, eps);
      }
    });
  });
}

void rms_norm_backward(const Tensor& grad, const MaybeTensor& grad_total, const Tensor& x, const Tensor& weight,
                       const Tensor& grad_x, const Tensor& grad_weight, float eps) {
  constexpr int64_t kMostShares = 128;
  const std::vector<float> gains = to_floats(weight);
  const int64_t width = gains.size(), rows = count_rows(x);
  // Each task sums its own share of the weight's gradient, so the threads' timing cannot change the total.
  const int64_t step = std::max(rows_per_task(width), ceil_div(rows, kMostShares));
  std::vector<float> shares(ceil_div(rows, step) * width);
  with_stream_type(grad, x, [&]<class T, class S> {
    const T* pulls = grad.data<T>();
    const S *input = x.data<S>(), *extra = grad_total ? grad_total->data<S>() : nullptr;
    S* output = grad_x.data<S>();
    parallel_rows(rows, step, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * width; at < end * width; at += width) {
        normalize_row_backward(pulls + at, extra ? extra + at : nullptr, input + at, gains.data(), output + at,
                               &shares[begin / step * width], width, eps);
      }
    });
  });
  for (auto share = shares.begin() + width; share != shares.end(); share += width) {
    std::transform(share, share + width, shares.begin(), shares.begin(), std::plus{});
  }
  with_float_type(grad_weight, [&]<class T> { convert(shares.data(), grad_weight.data<T>(), width); });
}

// Turns x [tokens, heads, dim], strided but for its last dimension, by table [positions, dim] of (cos, sin), which
// repeats over the tokens. A `direction` of -1 turns back.
void rotate_pairs(const Tensor& x, const Tensor& table, const Tensor& out, float direction) {
  const int64_t heads = x.sizes[1], dim = x.sizes[2], token_stride = x.strides[0], head_stride = x.strides[1];
  const float* turns = table.data<float>();
  with_float_type(x, [&]<class T> {
    const T* input = x.data<T>();
    T* output = out.data<T>();
    parallel_rows(x.sizes[0], rows_per_task(heads * dim), [&](int64_t begin, int64_t end) {
      const IntVec lanes = lane_numbers();
      const Vec signs = lanes & 1 ? splat(direction) : splat(-direction);
      for (int64_t token = begin; token < end; ++token) {
        const float* turn = turns + token % table.sizes[0] * dim;
        const T* source = input + token * token_stride;
        T* target = output + token * heads * dim;
        for_vectors(dim, [=](int64_t i, auto count) {
          const Vec both = load(turn + i, count);
          const Vec cos = pick(both, both, lanes & ~1), sin = pick(both, both, lanes | 1) * signs;
          for (int64_t head = 0; head < heads; ++head) {
            const Vec value = load(source + head * head_stride + i, count);
            store(target + head * dim + i, value * cos + pick(value, value, lanes ^ 1) * sin, count);
          }
        });
      }
    });
  });
}

void swiglu_forward(const Tensor& gate_up, const Tensor& out) {
  const int64_t width = out.sizes.back();
  with_float_type(gate_up, [&]<class T> {
    const T* input = gate_up.data<T>();
    T* output = out.data<T>();
    parallel_rows(count_rows(out), rows_per_task(width), [=](int64_t begin, int64_t end) {
      for (int64_t at = begin * width; at < end * width; at += width) {
        for_vectors(width, [=](int64_t i, auto count) {
          const Vec gate = load(input + 2 * at + i, count), up = load(input + 2 * at + width + i, count);
          store(output + at + i, gate * sigmoid(gate) * up, count);
        });
      }
    });
  });
}

void swiglu_backward(const Tensor& grad, const Tensor& gate_up, const Tensor& grad_gate_up) {
  const int64_t width = grad.sizes.back();
  with_float_type(gate_up, [&]<class T> {
    const T *pulls = grad.data<T>(), *input = gate_up.data<T>();
    T* output = grad_gate_up.data<T>();
    parallel_rows(count_rows(grad), rows_per_task(width), [=](int64_t begin, int64_t end) {
      for (int64_t at = begin * width; at < end * width; at += width) {
        for_vectors(width, [=](int64_t i, auto count) {
          const Vec gate = load(input + 2 * at + i, count), up = load(input + 2 * at + width + i, count);
          const Vec open = sigmoid(gate), pull = load(pulls + at + i, count) * open;
          store(output + 2 * at + i, pull * up * (1.0f + gate * (1.0f - open)), count);
          store(output + 2 * at + width + i, pull * gate, count);
        });
      }
    });
  });
}

}  // namespace ernie
