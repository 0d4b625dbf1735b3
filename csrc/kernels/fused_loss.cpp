// Statistics of the logits hidden [tokens, width] x weight [words, width]^T, and their gradients, a tile at a time.
//
// Tiles are [words, tokens]: with a token in each lane, its softmax needs no sum across lanes.
#include <cmath>
#include <optional>

#include "gemm.h"
#include "parallel.h"
#include "tensor.h"

namespace ernie {
namespace {

inline Vec exp(Vec x) { return exp2(x * kLog2E); }
inline IntVec load_ids(const int32_t* ids, int64_t count) {
  return IntVec(load(reinterpret_cast<const float*>(ids), count));
}

// The softmax of a vector of tokens over the words seen so far.
struct Softmax {
  Vec peak = splat(-INFINITY), total{}, weighted{}, target{};

  // Takes in `count` rows of logits, `stride` apart, among which the tokens' targets have the numbers `targets`.
  void add(const float* logits, int64_t count, int64_t stride, IntVec targets) {
    Vec top = peak, sum{}, moment{}, chosen = target;
    for (int32_t word = 0; word < count; ++word) top = max(top, load(logits + word * stride));
    for (int32_t word = 0; word < count; ++word) {
      const Vec logit = load(logits + word * stride), weight = exp(logit - top);
      sum += weight;
      moment += weight * logit;
      chosen = targets == word ? logit : chosen;
    }
    const Vec decay = exp(peak - top);
    peak = top, total = total * decay + sum, weighted = weighted * decay + moment, target = chosen;
  }

  void write(float* statistics, int lane) const {
    statistics[0] = peak[lane] + std::log(total[lane]);
    statistics[1] = target[lane];
    statistics[2] = weighted[lane] / total[lane];
  }
};

template <class T>
struct Logits {
  const T *hidden, *weight;
  const int32_t* targets;
  int64_t tokens, words, width;
  float scale;

  Logits(const Tensor& hidden, const Tensor& weight, const Tensor& targets, float scale)
      : hidden(hidden.data<T>()), weight(weight.data<T>()), targets(targets.data<int32_t>()), tokens(hidden.sizes[0]),
        words(weight.sizes[0]), width(weight.sizes[1]), scale(scale) {}
};

template <class T>
struct Scratch {
  Left<Factor<T>> left;
  Right<Factor<T>> right;
  Buffer<float> logits;
  Buffer<Factor<T>> grad;
};

constexpr int64_t kForwardTokens = 64, kForwardWords = 96;

template <class T>
void forward_block(const Logits<T>& in, int64_t first_token, float* statistics, Scratch<T>& scratch) {
  const int64_t tokens = std::min(kForwardTokens, in.tokens - first_token);
  float* logits = scratch.logits.reserve(kForwardWords * kForwardTokens);
  Softmax softmax[kForwardTokens / kLanes];
  scratch.right.set_transposed(in.hidden + first_token * in.width, in.width, tokens, in.width);
  for (int64_t first_word = 0; first_word < in.words; first_word += kForwardWords) {
    const int64_t words = std::min(kForwardWords, in.words - first_word);
    scratch.left.set(in.weight + first_word * in.width, words, in.width, in.width);
    multiply(scratch.left, scratch.right, [logits, scale = in.scale](int64_t word, int64_t token, Vec sums, int64_t) {
      store(logits + word * kForwardTokens + token, sums * scale);
    });
    for (int64_t token = 0; token < tokens; token += kLanes) {
      const IntVec targets = load_ids(in.targets + first_token + token, tokens - token) - int32_t(first_word);
      softmax[token / kLanes].add(logits + token, words, kForwardTokens, targets);
    }
  }
  for (int64_t token = 0; token < tokens; ++token) {
    softmax[token / kLanes].write(statistics + 3 * (first_token + token), token % kLanes);
  }
}

// Fills statistics [tokens, 3] with the log-sum-exp, the target's logit and the softmax's mean logit.
void statistics_forward(Tensor hidden, Tensor weight, Tensor targets, Tensor statistics, float scale) {
  float* out = statistics.data<float>();
  with_float_type(hidden, [&]<class T> {
    const Logits<T> in(hidden, weight, targets, scale);
    parallel_for<Scratch<T>>(ceil_div(in.tokens, kForwardTokens), [&](int64_t block, Scratch<T>& scratch) {
      forward_block(in, block * kForwardTokens, out, scratch);
    });
  });
}

struct Gradients {
  const float* terms;  // [4, tokens]: log_sum, base, slope and hit.
  float *hidden, *weight;
};

// The side of a backward tile. Its rows lie further apart than that, to spread over the cache's sets.
constexpr int64_t kSide = 256, kStride = kSide + 32;

template <class T>
void backward_tile(const Logits<T>& in, Gradients out, int64_t first_token, int64_t first_word, Scratch<T>& scratch) {
  const int64_t tokens = std::min(kSide, in.tokens - first_token), words = std::min(kSide, in.words - first_word);
  const int64_t width = in.width;
  const T *hidden = in.hidden + first_token * width, *weight = in.weight + first_word * width;
  auto& [left, right, logits_buffer, grad_buffer] = scratch;
  float* logits = logits_buffer.reserve(kSide * kPanel);
  Factor<T>* grad = grad_buffer.reserve(kSide * kStride);

  left.set(weight, words, width, width);
  for (int64_t panel = 0; panel < tokens; panel += kPanel) {
    const int64_t count = std::min(kPanel, tokens - panel);
    right.set_transposed(hidden + panel * width, width, count, width);
    multiply(left, right, [logits, scale = in.scale](int64_t word, int64_t token, Vec sums, int64_t) {
      store(logits + word * kPanel + token, sums * scale);
    });
    for (int64_t token = 0; token < count; token += kLanes) {
      const int64_t at = first_token + panel + token;
      auto term = [&](int row) { return load(out.terms + row * in.tokens + at, count - token); };
      const Vec log_sum = term(0), base = term(1), slope = term(2), hit = term(3);
      const IntVec targets = load_ids(in.targets + at, count - token) - int32_t(first_word);
      for (int32_t word = 0; word < words; ++word) {
        const Vec logit = load(logits + word * kPanel + token), smooth = exp(logit - log_sum) * (base + slope * logit);
        store(grad + word * kStride + panel + token, targets == word ? smooth + hit : smooth);
      }
    }
  }
  multiply(left.set_transposed(grad, tokens, words, kStride), right.set(weight, words, width, width),
           add_to(out.hidden + first_token * width, width));
  if (out.weight) {
    multiply(left.set(grad, words, tokens, kStride), right.set(hidden, tokens, width, width),
             add_to(out.weight + first_word * width, width));
  }
}

// Adds to the fp32 gradients. That of a logit z is exp(z - log_sum) * (base + slope * z), plus `hit` at the target.
void statistics_backward(Tensor hidden, Tensor weight, Tensor targets, Tensor terms, Tensor grad_hidden,
                         std::optional<Tensor> grad_weight, float scale) {
  const Gradients out{terms.data<float>(), grad_hidden.data<float>(),
                      grad_weight ? grad_weight->data<float>() : nullptr};
  with_float_type(hidden, [&]<class T> {
    const Logits<T> in(hidden, weight, targets, scale);
    const int64_t rows = ceil_div(in.tokens, kSide), columns = ceil_div(in.words, kSide);
    // The tiles of a diagonal share no token and no word, so they can add at once, and the order of sums is fixed.
    for (int64_t diagonal = 0; diagonal < std::max(rows, columns); ++diagonal) {
      parallel_for<Scratch<T>>(std::min(rows, columns), [&](int64_t tile, Scratch<T>& scratch) {
        const int64_t row = rows <= columns ? tile : (tile + diagonal) % rows;
        const int64_t column = rows <= columns ? (tile + diagonal) % columns : tile;
        backward_tile(in, out, row * kSide, column * kSide, scratch);
      });
    }
  });
}

}  // namespace

void bind_fused_loss(pybind11::module_& module) {
  bind_kernel(module, "statistics_forward", &statistics_forward);
  bind_kernel(module, "statistics_backward", &statistics_backward);
}

}  // namespace ernie
