// Attention's backward pass.
//
// A thread that takes a whole KV head gets all three gradients from five products a step. Where that would leave
// threads idle, a head is cut into tasks for ranges of queries (grad_q) and of keys (grad_k, grad_v), at seven products
// a step. Every sum runs in the same order either way, so the bits do not depend on the number of threads.
#include <numeric>
#include <utility>

#include "attention.h"
#include "parallel.h"

namespace ernie::attention {
namespace {

struct Task {
  int64_t batch, kv_head;
  Span ranks, keys;  // Of the query tiles in the plan's order, and of the keys.
  bool for_queries, for_keys;
};

template <class T>
struct Problem : Inputs<T> {
  Heads<T> out, grad_out, grad_q, grad_k, grad_v;
  const float *lse, *grad_lse;
};

template <class T>
class Backward {
  using F = Factor<T>;

 public:
  void run(const Problem<T>& in, const Task& task) {
    if (task.for_keys) grad_k_.clear(task.keys.count, in.dim), grad_v_.clear(task.keys.count, in.dim);
    for (int64_t rank = task.ranks.start; rank < task.ranks.end(); ++rank) {
      const TileList list = in.plan.list(task.batch, rank);
      for (int64_t head = task.kv_head * in.group(); head < (task.kv_head + 1) * in.group(); ++head) {
        in.plan.for_each_block(list, [&](Span rows) { run_block(in, task, head, list, rows); });
      }
    }
    for (int64_t key = 0; task.for_keys && key < task.keys.count; ++key) {
      grad_k_.write_row(key, in.scale, in.grad_k.at(task.batch, task.keys.start + key, task.kv_head));
      grad_v_.write_row(key, 1, in.grad_v.at(task.batch, task.keys.start + key, task.kv_head));
    }
  }

 private:
  void run_block(const Problem<T>& in, const Task& task, int64_t head, TileList list, Span rows) {
    if (task.for_queries) grad_q_.clear(rows.count, in.dim);
    bool loaded = false;
    in.plan.for_each_step(task.batch, list, rows, task.keys, [&](const Step& step) {
      if (!std::exchange(loaded, true)) load_block(in, task, head, rows);
      run_step(in, task, rows.count, step);
    });
    for (int64_t row = 0; task.for_queries && row < rows.count; ++row) {
      grad_q_.write_row(row, in.scale, in.grad_q.at(task.batch, rows.start + row, head));
    }
  }

  void load_block(const Problem<T>& in, const Task& task, int64_t head, Span rows) {
    const T *q = in.q.at(task.batch, rows.start, head), *grad_out = in.grad_out.at(task.batch, rows.start, head);
    q_transposed_.set_transposed(q, in.dim, rows.count, in.q.row_stride);
    grad_out_transposed_.set_transposed(grad_out, in.dim, rows.count, in.grad_out.row_stride);
    if (task.for_keys) {
      q_.set(q, rows.count, in.dim, in.q.row_stride);
      grad_out_.set(grad_out, rows.count, in.dim, in.grad_out.row_stride);
    }
    std::fill_n(log2_lse_, kQueries, 0.0f);
    std::fill_n(delta_, kQueries, 0.0f);
    for (int64_t row = 0; row < rows.count; ++row, grad_out += in.grad_out.row_stride) {
      const int64_t index = in.lse_index(task.batch, head, rows.start + row);
      if (in.lse[index] == -kInfinity) continue;
      const T* out = in.out.at(task.batch, rows.start + row, head);
      Vec sum{};
      for (int64_t d = 0; d < in.dim; d += kLanes) sum += load(out + d, in.dim - d) * load(grad_out + d, in.dim - d);
      log2_lse_[row] = in.lse[index] * kLog2E;
      delta_[row] = reduce_sum(sum) - in.grad_lse[index];
    }
  }

  void run_step(const Problem<T>& in, const Task& task, int64_t rows, const Step& step) {
    const T *k = in.k.at(task.batch, step.start, task.kv_head), *v = in.v.at(task.batch, step.start, task.kv_head);
    scores_.set(left_.set(k, step.count, in.dim, in.k.row_stride), q_transposed_, -kInfinity);
    scores_.hide(step, rows);
    grad_weights_.set(left_.set(v, step.count, in.dim, in.v.row_stride), grad_out_transposed_, 0);
    differentiate_softmax(rows, step.count, in.scale * kLog2E);
    if (task.for_keys) {
      const int64_t first = step.start - task.keys.start;
      multiply(left_.view(weights_, step.count, sizeof weights_[0], 4), grad_out_, grad_v_.adder(first));
      multiply(left_.view(grad_scores_, step.count, sizeof grad_scores_[0], 4), q_, grad_k_.adder(first));
    }
    if (task.for_queries) {
      multiply(grad_scores_by_query_.operand(rows), k_.set(k, step.count, in.dim, in.k.row_stride), grad_q_.adder(0));
    }
  }

  void differentiate_softmax(int64_t rows, int64_t keys, float log2_scale) {
    for (int64_t query = 0; query < rows; query += kLanes) {
      const Vec log2_lse = load(log2_lse_ + query), delta = load(delta_ + query);
      const auto differentiate = [&](int64_t key) {
        const Vec weight = exp2(scores_.at(key, query) * log2_scale - log2_lse);
        const Vec grad_score = weight * (grad_weights_.at(key, query) - delta);
        store(&weights_[key][query], weight);
        store(&grad_scores_[key][query], grad_score);
        return grad_score;
      };
      for (int64_t key = 0; key < keys; key += 2) {
        grad_scores_by_query_.put(key, query, differentiate(key), differentiate(key + 1));
      }
    }
  }

  Scores scores_, grad_weights_;
  alignas(64) F weights_[kKeys][kQueries], grad_scores_[kKeys][kQueries];
  WeightsByQuery<F> grad_scores_by_query_;
  alignas(64) float log2_lse_[kQueries], delta_[kQueries];
  Left<F> left_;
  Right<F> q_, q_transposed_, grad_out_, grad_out_transposed_, k_;
  Sums grad_q_, grad_k_, grad_v_;
};

// Whole heads, heaviest first, while they fit in a thread's share of the work; then the other heads in pieces.
std::vector<Task> share_out(const Plan& plan, int64_t batches, int64_t kv_heads, int64_t keys, int64_t threads) {
  constexpr double kSlack = 1.2;  // Pieces cost 1.4 times as much, so some idling is the better deal.
  constexpr int64_t kPieceKeys = 4 * kTile;
  std::vector<int64_t> work(batches), order(batches), loads(threads);
  for (int64_t batch = 0; batch < batches; ++batch) {
    for (int64_t rank = 0; rank < plan.query_tiles; ++rank) work[batch] += plan.list(batch, rank).live();
  }
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return work[a] > work[b]; });
  const double share = kSlack * std::accumulate(work.begin(), work.end(), 0.0) * kv_heads / threads;

  std::vector<Task> tasks, pieces;
  const Span all_ranks{0, plan.query_tiles}, all_keys{0, keys};
  for (const int64_t batch : order) {
    for (int64_t head = 0; head < kv_heads; ++head) {
      int64_t& least = *std::min_element(loads.begin(), loads.end());
      if (least + work[batch] <= share) {
        least += work[batch];
        tasks.push_back({batch, head, all_ranks, all_keys, true, true});
        continue;
      }
      for (int64_t key = 0; key < keys; key += kPieceKeys) {
        pieces.push_back({batch, head, all_ranks, {key, std::min(kPieceKeys, keys - key)}, false, true});
      }
      for (int64_t rank = 0; rank < plan.query_tiles; ++rank) {
        pieces.push_back({batch, head, {rank, 1}, all_keys, true, false});
      }
    }
  }
  std::stable_partition(pieces.begin(), pieces.end(), [](const Task& piece) { return piece.for_keys; });
  tasks.insert(tasks.end(), pieces.begin(), pieces.end());
  return tasks;
}

}  // namespace

void backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bounds, const Tensor& by_query,
              const Tensor& /*by_key*/, float scale, const Tensor& out, const Tensor& lse, const Tensor& grad_out,
              const Tensor& grad_lse, const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v) {
  with_float_type(q, [&]<class T> {
    const Problem<T> in{Inputs<T>(q, k, v, bounds, by_query, scale),
                        Heads<T>(out), Heads<T>(grad_out), Heads<T>(grad_q), Heads<T>(grad_k), Heads<T>(grad_v),
                        lse.data<float>(), grad_lse.data<float>()};
    const std::vector<Task> tasks = share_out(in.plan, in.batch, in.kv_heads, in.keys, count_threads());
    parallel_for<Backward<T>>(tasks.size(), [&](int64_t task, Backward<T>& worker) { worker.run(in, tasks[task]); });
  });
}

}  // namespace ernie::attention
