// Attention of single queries over a paged KV cache. See attention/decode.py.
#include <numeric>

#include "attention.h"
#include "parallel.h"

namespace ernie::attention {
namespace {

// A call with fewer elements of keys than this, counted for each query head, takes a few microseconds.
constexpr int64_t kBriefElements = 1 << 15;
constexpr int64_t kKeysAhead = 32;

// One KV head of one row's pages.
template <class T>
struct Cached {
  Heads<T> cache;
  const int32_t* pages;
  int64_t page_size, length, head;

  // The next kLanes keys from `first`. The last repeats past the end, where the cache may hold anything.
  void find(int64_t first, const T* (&found)[kLanes]) const {
    for (int64_t lane = 0, page = first / page_size, slot = first % page_size; lane < kLanes; ++page, slot = 0) {
      const int64_t end = std::min({kLanes, lane + page_size - slot, length - first});
      if (lane == end) return std::fill(found + lane, found + kLanes, found[lane - 1]);
      for (const T* key = cache.at(pages[page], slot, head); lane < end; key += cache.row_stride) found[lane++] = key;
    }
  }

  // Asks for the kLanes keys from `first`. The processor cannot foresee where pages lie, nor skip the other heads.
  // Unless it is inlined, GCC drops the call, as having no effect.
  [[gnu::always_inline]] void prefetch(int64_t first, int64_t dim) const {
    if (first >= length) return;
    const T* found[kLanes];
    find(first, found);
    for (const T* key : found) {
      for (int64_t d = 0; d < dim; d += 64 / sizeof(T)) __builtin_prefetch(key + d, 0, 2);
    }
  }
};

// The query heads of one KV head, which take each block of keys in turn while it is in the L1 cache.
class Group {
 public:
  template <class T>
  void attend(const T* q, const Cached<T>& keys, const Cached<T>& values, int64_t heads, int64_t dim, float scale,
              T* out) {
    const int64_t length = keys.length, stride = round_up(length, kLanes);
    float *scores = scores_.reserve(heads * stride), *inverses = inverses_.reserve(heads);
    const T* block[kLanes];
    for (int64_t key = 0; key < length; key += kLanes) {
      keys.prefetch(key + kKeysAhead, dim);
      keys.find(key, block);
      for (int64_t head = 0; head < heads; ++head) {
        const Vec score = dot_each(q + head * dim, block, dim) * (scale * kLog2E);
        store(scores + head * stride + key, lane_numbers() < int32_t(length - key) ? score : splat(-kInfinity));
      }
    }
    for (int64_t head = 0; head < heads; ++head) inverses[head] = weigh(scores + head * stride, stride);
    sums_.clear(heads, dim);
    const auto add = sums_.adder(0);
    for (int64_t key = 0; key < length; key += kLanes) {
      values.prefetch(key + kKeysAhead, dim);
      values.find(key, block);
      for_vectors(dim, [&](int64_t d, auto count) {
        Vec parts[kLanes];
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane) parts[lane] = load(block[lane] + d, count);
        for (int64_t head = 0; head < heads; ++head) {
          const float* weights = scores + head * stride + key;
          Vec halves[2] = {};
#pragma GCC unroll 16
          for (int lane = 0; lane < kLanes; ++lane) halves[lane % 2] += parts[lane] * weights[lane];
          add(head, d, halves[0] + halves[1], count);
        }
      });
    }
    for (int64_t head = 0; head < heads; ++head) sums_.write_row(head, inverses[head], out + head * dim);
  }

 private:
  // Lane n is the product of `query` and `keys[n]`.
  template <class T>
  static Vec dot_each(const T* query, const T* const (&keys)[kLanes], int64_t dim) {
    using F = Factor<T>;
    Vec sums[kLanes] = {};
    for_words<F>(dim, [&](int64_t d, auto count) {
      const WordVec part = words::along<F>(query + d, count);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        sums[lane] = words::multiply_add<F>(sums[lane], part, words::along<F>(keys[lane] + d, count));
      }
    });
    return reduce_each(sums);
  }

  // Turns scores into weights, and returns the factor that makes them sum to 1.
  static float weigh(float* scores, int64_t count) {
    Vec most = splat(-kInfinity), total{};
    for (int64_t i = 0; i < count; i += kLanes) most = max(most, load(scores + i));
    const float peak = reduce_max(most);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec weights = exp2(load(scores + i) - peak);
      store(scores + i, weights);
      total += weights;
    }
    return count ? 1 / reduce_sum(total) : 0;
  }

  Buffer<float> scores_, inverses_;
  Sums sums_;
};

void check_pages(const Tensor& cache, const Tensor& page_table, const int32_t* lengths) {
  const int64_t max_pages = page_table.sizes[1], page_size = cache.sizes[1];
  for (int64_t row = 0; row < page_table.sizes[0]; ++row) {
    if (lengths[row] < 0 || lengths[row] > max_pages * page_size) {
      throw std::invalid_argument("lengths[" + std::to_string(row) + "] is " + std::to_string(lengths[row]) +
                                  "; it must be from 0 to the " + std::to_string(max_pages * page_size) +
                                  " keys that a row of page_table holds");
    }
    const int32_t* pages = page_table.data<int32_t>() + row * max_pages;
    for (int64_t i = 0; i < ceil_div(lengths[row], page_size); ++i) {
      if (pages[i] >= 0 && pages[i] < cache.sizes[0]) continue;
      throw std::invalid_argument("page_table[" + std::to_string(row) + "] uses page " + std::to_string(pages[i]) +
                                  ", but the caches have " + std::to_string(cache.sizes[0]) + " pages");
    }
  }
}

}  // namespace

void decode(const Tensor& q, const Tensor& key_cache, const Tensor& value_cache, const Tensor& page_table,
            const Tensor& all_lengths, float scale, const Tensor& out) {
  const int32_t *table = page_table.data<int32_t>(), *lengths = all_lengths.data<int32_t>();
  check_pages(key_cache, page_table, lengths);
  const int64_t page_size = key_cache.sizes[1], kv_heads = key_cache.sizes[2];
  const int64_t group = q.sizes[1] / kv_heads, dim = q.sizes[2];
  const bool brief = std::accumulate(lengths, lengths + q.sizes[0], int64_t{0}) * q.sizes[1] * dim < kBriefElements;
  with_float_type(q, [&]<class T> {
    const Heads<T> keys(key_cache), values(value_cache);
    T *queries = q.data<T>(), *output = out.data<T>();
    parallel_for<Group>(q.sizes[0] * kv_heads, [&](int64_t task, Group& worker) {
      const int64_t row = task / kv_heads, head = task % kv_heads, first = task * group * dim;
      const int32_t* pages = table + row * page_table.sizes[1];
      worker.attend<T>(queries + first, {keys, pages, page_size, lengths[row], head},
                       {values, pages, page_size, lengths[row], head}, group, dim, scale, output + first);
    }, brief);
  });
}

}  // namespace ernie::attention
