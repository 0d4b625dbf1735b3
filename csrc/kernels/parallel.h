// Spreading work over the cores. With OpenMP the threads are PyTorch's own, and `torch.set_num_threads` applies.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace ernie {

inline int64_t count_threads() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return std::max(1u, std::thread::hardware_concurrency());
#endif
}

// Runs `body(task, scratch)` for each task in [0, tasks), where each thread has a Scratch of its own. Threads take
// tasks as they come free, so a result is reproducible only if each element of it belongs to one task.
// Work that is `brief` stays on the calling thread, which would finish it before the others woke.
template <class Scratch, class Body>
void parallel_for(int64_t tasks, Body&& body, bool brief = false) {
  std::atomic<int64_t> next = 0;
  auto work = [&] {
    Scratch scratch;
    for (int64_t task = next++; task < tasks; task = next++) body(task, scratch);
  };
  if (brief || tasks <= 1) return work();
#ifdef _OPENMP
#pragma omp parallel
  work();
#else
  std::vector<std::thread> others;
  for (int64_t i = 1; i < std::min(tasks, count_threads()); ++i) others.emplace_back(work);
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
