// The router: softmax, top-k and renormalisation in one pass over each token's logits. See moe/router.py.
#include <limits>

#include "kernels.h"
#include "parallel.h"

namespace ernie {
namespace {

constexpr int64_t kTaskTokens = 128;
// An expert that is masked or taken scores below all others, even those whose score is NaN.
constexpr float kBarred = -std::numeric_limits<float>::infinity(), kLowest = std::numeric_limits<float>::lowest();

// `probabilities` has room for whole vectors.
void softmax(const float* logits, int64_t experts, float* probabilities) {
  Vec most = splat(kBarred), total{};
  for (int64_t i = 0; i < experts; i += kLanes) most = max(load(logits + i, experts - i, kBarred), most);
  const float largest = reduce_max(most);
  for (int64_t i = 0; i < experts; i += kLanes) {
    const Vec power = exp2((load(logits + i, experts - i, kBarred) - largest) * kLog2E);
    store(probabilities + i, power);
    total += power;
  }
  const float sum = reduce_sum(total);
  for (int64_t i = 0; i < experts; i += kLanes) store(probabilities + i, load(probabilities + i) / sum);
}

// Bars and returns the first expert with the highest score, or -1 if all are barred. `scores` is whole vectors.
int32_t take_best(std::vector<float>& scores) {
  Vec best = splat(kBarred), index{};
  const Vec lanes = __builtin_convertvector(lane_numbers(), Vec);
  for (size_t i = 0; i < scores.size(); i += kLanes) {
    const Vec score = load(&scores[i]);
    index = score > best ? lanes + float(i) : index;
    best = max(score, best);
  }
  const float highest = reduce_max(best);
  if (highest == kBarred) return -1;
  const int32_t expert = -reduce_max(best == highest ? -index : splat(kBarred));
  scores[expert] = kBarred;
  return expert;
}

float sum_chosen(const std::vector<float>& probabilities, const int32_t* ids, int64_t top_k) {
  float sum = 0;
  for (int64_t choice = 0; choice < top_k; ++choice) sum += ids[choice] < 0 ? 0 : probabilities[ids[choice]];
  return sum;
}

}  // namespace

void route(const Tensor& all_logits, const Tensor& biases, const MaybeTensor& expert_mask,
           const MaybeTensor& forced_ids, float floor, const Tensor& ids_out, const Tensor& weights_out) {
  const int64_t experts = all_logits.sizes[1], top_k = ids_out.sizes[1], padded = round_up(experts, kLanes);
  const float *logits = all_logits.data<float>(), *bias = biases.data<float>();
  const int64_t* forced = forced_ids ? forced_ids->data<int64_t>() : nullptr;
  int32_t* ids = ids_out.data<int32_t>();
  float* weights = weights_out.data<float>();
  std::vector<float> allowed(padded);
  for (int64_t i = 0; i < experts; ++i) allowed[i] = !expert_mask || expert_mask->data<bool>()[i];

  parallel_rows(all_logits.sizes[0], kTaskTokens, [&](int64_t begin, int64_t end) {
    std::vector<float> probabilities(padded), scores(padded);
    for (int64_t token = begin; token < end; ++token) {
      softmax(logits + token * experts, experts, probabilities.data());
      for (int64_t i = 0; i < experts; i += kLanes) {
        const Vec score = max(load(&probabilities[i]) + load(bias + i, experts - i), splat(kLowest));
        store(&scores[i], load(&allowed[i]) > 0.0f ? score : splat(kBarred));
      }
      const int64_t first = token * top_k;
      for (int64_t slot = first; slot < first + top_k; ++slot) {
        ids[slot] = !forced ? take_best(scores) : forced[slot] >= 0 && forced[slot] < experts ? forced[slot] : -1;
      }
      const float divisor = std::max(sum_chosen(probabilities, ids + first, top_k), floor);
      for (int64_t slot = first; slot < first + top_k; ++slot) {
        weights[slot] = ids[slot] < 0 ? 0 : probabilities[ids[slot]] / divisor;
      }
    }
  });
}

// The weights are a softmax over the chosen experts alone, unless the floor divides: then it is over all experts.
void route_backward(const Tensor& all_logits, const Tensor& all_ids, const Tensor& grad_weights, float floor,
                    const Tensor& grad_logits) {
  const int64_t experts = all_logits.sizes[1], top_k = all_ids.sizes[1];
  const float *logits = all_logits.data<float>(), *all_grads = grad_weights.data<float>();
  const int32_t* chosen = all_ids.data<int32_t>();
  float* results = grad_logits.data<float>();
  parallel_rows(all_logits.sizes[0], kTaskTokens, [&](int64_t begin, int64_t end) {
    std::vector<float> probabilities(round_up(experts, kLanes));
    for (int64_t token = begin; token < end; ++token) {
      const int32_t* ids = chosen + token * top_k;
      const float* grads = all_grads + token * top_k;
      float* result = results + token * experts;
      softmax(logits + token * experts, experts, probabilities.data());
      const float sum = sum_chosen(probabilities, ids, top_k), divisor = std::max(sum, floor);
      float mean = 0;
      for (int64_t i = 0; i < top_k; ++i) mean += ids[i] < 0 ? 0 : probabilities[ids[i]] / divisor * grads[i];
      const bool floored = sum < floor;
      for (int64_t expert = 0; expert < experts; ++expert) result[expert] = floored ? -mean * probabilities[expert] : 0;
      for (int64_t i = 0; i < top_k; ++i) {
        if (ids[i] >= 0) result[ids[i]] += probabilities[ids[i]] / divisor * (grads[i] - (floored ? 0 : mean));
      }
    }
  });
}

}  // namespace ernie
