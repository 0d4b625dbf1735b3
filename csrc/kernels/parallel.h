// Spreading work over the cores. With OpenMP the threads are PyTorch's own, and `torch.set_num_threads` applies.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace ernie {

// Runs `body(task, scratch)` for each task in [0, tasks), where each thread has a Scratch of its own. Threads take
// tasks as they come free, so a result is reproducible only if each element of it belongs to one task.
template <class Scratch, class Body>
void parallel_for(int64_t tasks, Body&& body) {
  std::atomic<int64_t> next = 0;
  auto work = [&] {
    Scratch scratch;
    for (int64_t task = next++; task < tasks; task = next++) body(task, scratch);
  };
#ifdef _OPENMP
#pragma omp parallel if (tasks > 1)
  work();
#else
  std::vector<std::thread> others;
  for (int64_t i = 1; i < std::min<int64_t>(tasks, std::thread::hardware_concurrency()); ++i) others.emplace_back(work);
  work();
  for (auto& thread : others) thread.join();
#endif
}

// Runs `body(begin, end)` on consecutive ranges of `step` rows.
template <class Body>
void parallel_rows(int64_t rows, int64_t step, Body&& body) {
  struct Nothing {};
  parallel_for<Nothing>((rows + step - 1) / step,
                        [&](int64_t task, Nothing&) { body(task * step, std::min(rows, (task + 1) * step)); });
}

}  // namespace ernie
