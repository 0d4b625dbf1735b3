// What attention's forward and backward share: their inputs, and the walk of a block of queries over its live keys.
//
// Scores are held as [key][query]. Softmax then needs no sum across lanes, and a key's mask is one word of bits.
#pragma once

#include <limits>

#include "gemm.h"
#include "kernels.h"

namespace ernie::attention {

constexpr int64_t kTile = 128, kHeader = 3;  // As in attention/plan.py.
constexpr int64_t kQueries = 64, kKeys = 64;  // A step's scores and operands stay in the L1 cache.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A tensor [batch, length, heads, dim] whose last dimension is dense.
template <class T>
struct Heads {
  T* data;
  int64_t batch_stride, row_stride, head_stride;

  explicit Heads(const Tensor& x)
      : data(x.data<T>()), batch_stride(x.strides[0]), row_stride(x.strides[1]), head_stride(x.strides[2]) {}
  T* at(int64_t batch, int64_t row, int64_t head) const {
    return data + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

// The rows or keys [start, start + count).
struct Span {
  int64_t start, count;

  int64_t end() const { return start + count; }
};

// One row of the plan's `by_query`.
struct TileList {
  const int32_t* row;

  int64_t full() const { return row[1]; }
  int64_t live() const { return row[2]; }
  int64_t key_tile(int64_t index) const { return row[kHeader + index]; }
  int64_t query_tile() const { return row[0]; }
};

// The keys of one step. Bit i of visible[j] tells whether query i sees key j; `visible` is null if all see all.
struct Step : Span {
  const uint64_t* visible;
};

class Plan {
 public:
  const int64_t queries, query_tiles;

  Plan(const Tensor& bounds, const Tensor& by_query, int64_t queries)
      : queries(queries),
        query_tiles(by_query.sizes[1]),
        bounds_(bounds.data<int32_t>()),
        lists_(by_query.data<int32_t>()),
        masks_(bounds.sizes[0]),
        ranges_(bounds.sizes[1]),
        padded_keys_(bounds.sizes[3]),
        list_size_(by_query.sizes[2]) {}

  // Rank 0 is the query tile with most work.
  TileList list(int64_t batch, int64_t rank) const {
    return {lists_ + (batch % masks_ * query_tiles + rank) * list_size_};
  }

  // Calls `body(rows)` for each block of the list's queries.
  template <class Body>
  void for_each_block(TileList list, Body&& body) const {
    const int64_t first = list.query_tile() * kTile, end = std::min(queries, first + kTile);
    for (int64_t row = first; row < end; row += kQueries) body(Span{row, std::min(kQueries, end - row)});
  }

  // Calls `body(step)` over the keys that `rows` see, in those of the list's tiles that start within `keys`.
  template <class Body>
  void for_each_step(int64_t batch, TileList list, Span rows, Span keys, Body&& body) const {
    for (int64_t index = 0; index < list.live(); ++index) {
      const int64_t tile_start = list.key_tile(index) * kTile;
      if (tile_start < keys.start || tile_start >= keys.end()) continue;
      for (int64_t key = tile_start; key < tile_start + kTile; key += kKeys) {
        uint64_t visible[kKeys];
        const Step step = index < list.full() ? Step{{key, kKeys}, nullptr} : trim(batch, rows, key, visible);
        if (step.count > 0) body(step);
      }
    }
  }

 private:
  // Fills `visible` for the keys from `key`, and leaves out those at either end that no row sees.
  Step trim(int64_t batch, Span rows, int64_t key, uint64_t (&visible)[kKeys]) const {
    const auto before = [&](int64_t row) {
      const int64_t count = std::max<int64_t>(row - rows.start, 0);
      return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
    };
    std::fill_n(visible, kKeys, 0);
    for (int64_t range = 0; range < ranges_; ++range) {
      const int32_t* start = bounds_ + (batch % masks_ * ranges_ + range) * 2 * padded_keys_ + key;
      const int32_t* length = start + padded_keys_;
      for (int64_t j = 0; j < kKeys; ++j) visible[j] |= before(start[j] + length[j]) & ~before(start[j]);
    }
    int64_t first = 0, end = kKeys;
    while (first < end && !visible[first]) ++first;
    while (first < end && !visible[end - 1]) --end;
    return {{key + first, end - first}, visible + first};
  }

  const int32_t *bounds_, *lists_;
  int64_t masks_, ranges_, padded_keys_, list_size_;
};

template <class T>
struct Inputs {
  Heads<T> q, k, v;
  Plan plan;
  float scale;
  int64_t batch, keys, heads, kv_heads, dim;

  Inputs(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bounds, const Tensor& by_query, float scale)
      : q(q), k(k), v(v), plan(bounds, by_query, q.sizes[1]), scale(scale),
        batch(q.sizes[0]), keys(k.sizes[1]), heads(q.sizes[2]), kv_heads(k.sizes[2]), dim(q.sizes[3]) {}

  int64_t group() const { return heads / kv_heads; }
  int64_t lse_index(int64_t sequence, int64_t head, int64_t row) const {
    return (sequence * heads + head) * plan.queries + row;
  }
};

// A float for each pair of a step.
struct alignas(64) Scores {
  float values[kKeys][kQueries];

  Vec at(int64_t key, int64_t query) const { return load(&values[key][query]); }

  // left x right, and `fill` in one more row if that evens the count, as keys are then taken two at a time.
  template <class F>
  void set(const Left<F>& left, const Right<F>& right, float fill) {
    multiply(left, right, [this](int64_t key, int64_t query, Vec sums, int64_t) { store(&values[key][query], sums); });
    if (left.rows % 2) std::fill_n(values[left.rows], kQueries, fill);
  }

  void hide(const Step& step, int64_t queries) {
    if (!step.visible) return;
    const WordVec lane_bits = (WordVec{} + 1) << WordVec(lane_numbers());
    for (int64_t key = 0; key < step.count; ++key) {
      if (step.visible[key] == ~uint64_t{0}) continue;
      for (int64_t query = 0; query < queries; query += kLanes) {
        const WordVec shown = lane_bits & uint32_t(step.visible[key] >> query);
        store(&values[key][query], shown != 0 ? at(key, query) : splat(-kInfinity));
      }
    }
  }
};

// A step's weights as the left operand [query, key] of a product over the keys.
template <class F>
struct alignas(64) WeightsByQuery {
  uint32_t words[kKeys / words::kDepth<F>][kQueries];
  Left<F> left;

  // The weights of an even `key` and of the next.
  void put(int64_t key, int64_t query, Vec first, Vec second) {
#ifdef __AVX512BF16__
    if constexpr (std::is_same_v<F, BFloat16>) {
      const IntVec interleave = lane_numbers() * 0x10001 + (int32_t(kLanes) << 16);
      const __m512i halves = __m512i(_mm512_cvtne2ps_pbh(second, first));
      return write(&words[key / 2][query], _mm512_permutexvar_epi16(__m512i(interleave), halves));
    }
#endif
    write(&words[key][query], first);
    write(&words[key + 1][query], second);
  }

  const Left<F>& operand(int64_t queries) { return left.view(words, queries, 4, sizeof words[0]); }
};

// Rows of fp32 sums, padded to whole vectors.
class Sums {
 public:
  void clear(int64_t rows, int64_t dim) {
    dim_ = dim, stride_ = round_up(dim, kLanes);
    std::fill_n(memory_.reserve(rows * stride_), rows * stride_, 0.0f);
  }

  // A sink that adds a product to the rows from `first`.
  auto adder(int64_t first) {
    return [data = memory_.data() + first * stride_, stride = stride_](int64_t row, int64_t column, Vec sums, int64_t) {
      store(data + row * stride + column, load(data + row * stride + column) + sums);
    };
  }

  // A sink that adds a product after multiplying each row by its `decay`.
  auto decaying_adder(const float* decay) {
    return [decay, data = memory_.data(), stride = stride_](int64_t row, int64_t column, Vec sums, int64_t) {
      store(data + row * stride + column, load(data + row * stride + column) * decay[row] + sums);
    };
  }

  template <class T>
  void write_row(int64_t row, float factor, T* target) const {
    const float* source = memory_.data() + row * stride_;
    for (int64_t d = 0; d < dim_; d += kLanes) store(target + d, load(source + d) * factor, dim_ - d);
  }

 private:
  Buffer<float> memory_;
  int64_t dim_ = 0, stride_ = 0;
};

}  // namespace ernie::attention
