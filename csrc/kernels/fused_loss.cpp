// Statistics of the logits hidden [tokens, width] x weight [words, width]^T, and their gradients, a tile at a time.
//
// Tiles are [words, tokens]: with a token in each lane, its softmax needs no sum across lanes. Logits that are
// kept for backward lie in such tiles too, as [blocks of tokens, words, kBlockTokens].
#include <cmath>

#include "gemm.h"
#include "kernels.h"
#include "parallel.h"
#include "prefetch.h"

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

constexpr int64_t kBlockTokens = 64, kForwardWords = 96;

template <class T>
struct Scratch {
  Left<Factor<T>> left;
  Right<Factor<T>> right;
  Buffer<float> logits;
  Buffer<Factor<T>> grad;
  Prefetcher prefetcher;
};

template <class T>
struct Logits {
  const T *hidden, *weight;
  const int32_t* targets;
  int64_t tokens, words, width;
  float scale;
  float* kept;

  Logits(const Tensor& hidden, const Tensor& weight, const Tensor& targets, float scale, const MaybeTensor& kept)
      : hidden(hidden.data<T>()), weight(weight.data<T>()), targets(targets.data<int32_t>()), tokens(hidden.sizes[0]),
        words(weight.sizes[0]), width(weight.sizes[1]), scale(scale), kept(kept ? kept->data<float>() : nullptr) {}

  // Where the logits of a block of tokens and `count` words belong.
  float* place(int64_t first_token, int64_t first_word, int64_t count, Scratch<T>& scratch) const {
    return kept ? kept + first_token * words + first_word * kBlockTokens : scratch.logits.reserve(count * kBlockTokens);
  }

  // Of the words in `scratch.left` and the block of tokens in `scratch.right`.
  void compute(Scratch<T>& scratch, float* logits) const {
    auto sink = [logits, scale = scale](int64_t word, int64_t token, Vec sums, int64_t) {
      store(logits + word * kBlockTokens + token, sums * scale);
    };
    scratch.prefetcher.multiply(scratch.left, scratch.right, sink);
  }
};

template <class T>
void forward_block(const Logits<T>& in, int64_t first_token, float* statistics, Scratch<T>& scratch) {
  const int64_t tokens = std::min(kBlockTokens, in.tokens - first_token);
  Softmax softmax[kBlockTokens / kLanes];
  scratch.right.set_transposed(in.hidden + first_token * in.width, in.width, tokens, in.width);
  for (int64_t first_word = 0; first_word < in.words; first_word += kForwardWords) {
    const int64_t words = std::min(kForwardWords, in.words - first_word);
    float* logits = in.place(first_token, first_word, words, scratch);
    scratch.left.set(in.weight + first_word * in.width, words, in.width, in.width);
    const int64_t next = std::min(kForwardWords, in.words - first_word - words);
    scratch.prefetcher.add({in.weight + (first_word + words) * in.width, next * in.width * sizeof(T)});
    if (in.kept) scratch.prefetcher.add({logits + words * kBlockTokens, next * kBlockTokens * sizeof(float)});
    in.compute(scratch, logits);
    for (int64_t token = 0; token < tokens; token += kLanes) {
      const IntVec targets = load_ids(in.targets + first_token + token, tokens - token) - int32_t(first_word);
      softmax[token / kLanes].add(logits + token, words, kBlockTokens, targets);
    }
  }
  for (int64_t token = 0; token < tokens; ++token) {
    softmax[token / kLanes].write(statistics + 3 * (first_token + token), token % kLanes);
  }
}

struct Gradients {
  const float* terms;  // [4, tokens]: log_sum, base, slope and hit.
  float *hidden, *weight;
};

// The side of a backward tile. Its rows lie further apart than that, to spread over the cache's sets.
constexpr int64_t kSide = 256, kStride = kSide + 32;

// As `add_to`, for a target too large for the cache. It asks for what the next panel of `multiply` will add to.
auto add_ahead(float* target, int64_t stride) {
  return [=](int64_t row, int64_t column, Vec sums, int64_t count) {
    __builtin_prefetch(target + row * stride + column + kPanel, 0, 2);
    add_to(target, stride)(row, column, sums, count);
  };
}

template <class T>
void backward_tile(const Logits<T>& in, Gradients out, int64_t first_token, int64_t first_word, Scratch<T>& scratch) {
  const int64_t tokens = std::min(kSide, in.tokens - first_token), words = std::min(kSide, in.words - first_word);
  const int64_t width = in.width;
  const T *hidden = in.hidden + first_token * width, *weight = in.weight + first_word * width;
  Left<Factor<T>>& left = scratch.left;
  Right<Factor<T>>& right = scratch.right;
  Factor<T>* grad = scratch.grad.reserve(kSide * kStride);

  if (!in.kept) left.set(weight, words, width, width);
  for (int64_t block = 0; block < tokens; block += kBlockTokens) {
    const int64_t count = std::min(kBlockTokens, tokens - block);
    float* logits = in.place(first_token + block, first_word, words, scratch);
    if (!in.kept) {
      right.set_transposed(hidden + block * width, width, count, width);
      in.compute(scratch, logits);
    }
    for (int64_t token = 0; token < count; token += kLanes) {
      const int64_t at = first_token + block + token;
      auto term = [&](int row) { return load(out.terms + row * in.tokens + at, count - token); };
      const Vec log_sum = term(0), base = term(1), slope = term(2), hit = term(3);
      const IntVec targets = load_ids(in.targets + at, count - token) - int32_t(first_word);
      for (int32_t word = 0; word < words; ++word) {
        const Vec logit = load(logits + word * kBlockTokens + token);
        const Vec smooth = exp(logit - log_sum) * (base + slope * logit);
        store(grad + word * kStride + block + token, targets == word ? smooth + hit : smooth);
        // The next block of tokens, in the order of memory.
        if (in.kept) __builtin_prefetch(logits + in.words * kBlockTokens + token * words + word * kLanes, 0, 2);
      }
    }
  }
  multiply(left.set_transposed(grad, tokens, words, kStride), right.set(weight, words, width, width),
           add_ahead(out.hidden + first_token * width, width));
  if (out.weight) {
    multiply(left.set(grad, words, tokens, kStride), right.set(hidden, tokens, width, width),
             add_ahead(out.weight + first_word * width, width));
  }
}

}  // namespace

// Fills statistics [tokens, 3] with the log-sum-exp, the target's logit and the softmax's mean logit.
void statistics_forward(const Tensor& hidden, const Tensor& weight, const Tensor& targets, const Tensor& statistics,
                        float scale, const MaybeTensor& kept) {
  float* out = statistics.data<float>();
  with_float_type(hidden, [&]<class T> {
    const Logits<T> in(hidden, weight, targets, scale, kept);
    parallel_for<Scratch<T>>(ceil_div(in.tokens, kBlockTokens), [&](int64_t block, Scratch<T>& scratch) {
      forward_block(in, block * kBlockTokens, out, scratch);
    });
  });
}

// Adds to the fp32 gradients. That of a logit z is exp(z - log_sum) * (base + slope * z), plus `hit` at the target.
void statistics_backward(const Tensor& hidden, const Tensor& weight, const Tensor& targets, const Tensor& terms,
                         const Tensor& grad_hidden, const MaybeTensor& grad_weight, float scale,
                         const MaybeTensor& kept) {
  const Gradients out{terms.data<float>(), grad_hidden.data<float>(),
                      grad_weight ? grad_weight->data<float>() : nullptr};
  with_float_type(hidden, [&]<class T> {
    const Logits<T> in(hidden, weight, targets, scale, kept);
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

}  // namespace ernie
