// Attention's forward pass: a running softmax over the live keys of each block of queries.
#include "attention.h"

#include <cmath>

#include "parallel.h"

namespace ernie::attention {
namespace {

template <class T>
class Forward {
  using F = Factor<T>;

 public:
  // Writes the output and lse of one block of one head.
  void attend(const Inputs<T>& in, int64_t batch, int64_t head, TileList list, Span rows, Heads<T> out, float* lse) {
    const int64_t kv_head = head / in.group();
    queries_.set_transposed(in.q.at(batch, rows.start, head), in.dim, rows.count, in.q.row_stride);
    sums_.clear(rows.count, in.dim);
    // A finite start keeps NaN out of the rows that have seen no key yet.
    std::fill_n(peak_, kQueries, std::numeric_limits<float>::lowest());
    std::fill_n(total_, kQueries, 0.0f);

    in.plan.for_each_step(batch, list, rows, {0, in.keys}, [&](const Step& step) {
      keys_.set(in.k.at(batch, step.start, kv_head), step.count, in.dim, in.k.row_stride);
      values_.set(in.v.at(batch, step.start, kv_head), step.count, in.dim, in.v.row_stride);
      scores_.set(keys_, queries_, -kInfinity);
      scores_.hide(step, rows.count);
      for (int64_t query = 0; query < rows.count; query += kLanes) weigh(query, step.count, in.scale * kLog2E);
      multiply(weights_.operand(rows.count), values_, sums_.decaying_adder(decay_));
    });

    for (int64_t row = 0; row < rows.count; ++row) {
      sums_.write_row(row, total_[row] == 0 ? 0 : 1 / total_[row], out.at(batch, rows.start + row, head));
      lse[in.lse_index(batch, head, rows.start + row)] = (peak_[row] + std::log2(total_[row])) / kLog2E;
    }
  }

 private:
  // Turns the scores of one vector of queries into weights, relative to their highest score so far.
  void weigh(int64_t query, int64_t keys, float log2_scale) {
    Vec even = splat(-kInfinity), odd = even;
    for (int64_t key = 0; key < keys; key += 2) {
      even = max(even, scores_.at(key, query)), odd = max(odd, scores_.at(key + 1, query));
    }
    const Vec before = load(peak_ + query), peak = max(before, max(even, odd) * log2_scale);
    Vec total{};
    for (int64_t key = 0; key < keys; key += 2) {
      const Vec first = exp2(scores_.at(key, query) * log2_scale - peak);
      const Vec second = exp2(scores_.at(key + 1, query) * log2_scale - peak);
      weights_.put(key, query, first, second);
      total += first + second;
    }
    const Vec decay = exp2(before - peak);
    store(peak_ + query, peak);
    store(decay_ + query, decay);
    store(total_ + query, load(total_ + query) * decay + total);
  }

  Scores scores_;
  WeightsByQuery<F> weights_;
  alignas(64) float peak_[kQueries], total_[kQueries], decay_[kQueries];
  Left<F> keys_;
  Right<F> queries_, values_;
  Sums sums_;
};

}  // namespace

void forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bounds, const Tensor& by_query,
             float scale, const Tensor& out, const Tensor& lse) {
  with_float_type(q, [&]<class T> {
    const Inputs<T> in(q, k, v, bounds, by_query, scale);
    const Heads<T> output(out);
    float* const lse_data = lse.data<float>();
    const int64_t tiles = in.plan.query_tiles;
    parallel_for<Forward<T>>(in.batch * in.heads * tiles, [&](int64_t task, Forward<T>& worker) {
      const int64_t batch = task / tiles / in.heads, head = task / tiles % in.heads;
      const TileList list = in.plan.list(batch, task % tiles);
      in.plan.for_each_block(list, [&](Span rows) { worker.attend(in, batch, head, list, rows, output, lse_data); });
    });
  });
}

}  // namespace ernie::attention
