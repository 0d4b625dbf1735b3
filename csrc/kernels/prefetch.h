// Fetching the next task's data during this task's product. An expert with few rows takes about as long to read from
// memory as to multiply, and the processor cannot foresee where its weights and gathered rows are.
#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "gemm.h"
#include "parallel.h"

namespace ernie {

class Prefetcher {
 public:
  // Whatever would crowd the L2 cache is left out.
  void add(std::pair<const void*, int64_t> span) {
    const auto [start, bytes] = span;
    const int64_t lines = std::min(ceil_div(bytes, kLine), kMostLines - lines_);
    if (lines > 0) ranges_.push_back({static_cast<const char*>(start), lines}), lines_ += lines;
  }

  // `multiply`, with the fetches spread over its tiles.
  template <class F, class Sink>
  void multiply(const Left<F>& left, const Right<F>& right, Sink sink) {
    const int64_t share = ceil_div(lines_, ceil_div(right.columns, kPanel) * ceil_div(left.rows, kTileRows));
    for (int64_t column = 0; column < right.columns; column += kPanel) {
      for (int64_t row = 0; row < left.rows; row += kTileRows) {
        fetch(share);
        multiply_tile<kTileRows>(left, right, row, column, sink);
      }
    }
    ranges_.clear(), next_ = 0, lines_ = 0;
  }

 private:
  static constexpr int64_t kLine = 64, kMostLines = (384 << 10) / kLine;
  struct Range {
    const char* start;
    int64_t lines;
  };

  void fetch(int64_t lines) {
    while (lines > 0 && next_ < ranges_.size()) {
      Range& range = ranges_[next_];
      const int64_t count = std::min(lines, range.lines);
      for (int64_t line = 0; line < count; ++line) __builtin_prefetch(range.start + line * kLine, 0, 2);
      range.start += count * kLine, range.lines -= count, lines -= count;
      next_ += range.lines == 0;
    }
  }

  std::vector<Range> ranges_;
  size_t next_ = 0;
  int64_t lines_ = 0;
};

// Like `parallel_for`, but runs `body(task, next, scratch)`, where `next` is this thread's next task, or -1. The last
// tasks are not claimed ahead, so that no thread waits while another holds two.
template <class Scratch, class Body>
void parallel_with_next(int64_t tasks, Body&& body) {
  std::atomic<int64_t> claimed = 0, threads = 0;
  parallel_for<Scratch>(tasks, [&](int64_t, Scratch& scratch) {
    ++threads;
    for (int64_t task = claimed++; task < tasks;) {
      const int64_t ahead = claimed + threads < tasks ? claimed++ : tasks;
      body(task, ahead < tasks ? ahead : -1, scratch);
      task = ahead < tasks ? ahead : claimed++;
    }
  });
}

}  // namespace ernie
