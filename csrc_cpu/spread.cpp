#include "csrc_cpu/spread.h"

#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

namespace apex_adapt::cpu {
namespace {

// malloc often hands out a large result as pages that the system has yet to supply. Asking for them
// at once is cheaper than a fault for each, and than the prefetches that would miss them meanwhile.
void map_pages([[maybe_unused]] Array first, [[maybe_unused]] Array last) {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // not in older headers; Linux before 5.14 just refuses it
  constexpr uintptr_t kLeastBytes = 1 << 17, kLeastForHugePages = 1 << 22;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(first.data) + page - 1) & -page;
  const uintptr_t end = reinterpret_cast<uintptr_t>(last.data) & -page;
  if (end < begin + kLeastBytes) return;
  unsigned char resident = 0;  // a heap is trimmed from its end, so the last page tells
  if (mincore(reinterpret_cast<void*>(end - page), page, &resident) || resident & 1) return;
  if (end - begin >= kLeastForHugePages) {  // All of it is about to be written, so none is wasted.
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
  madvise(reinterpret_cast<void*>(begin), end - begin, kPopulateWrite);
#endif
}

}  // namespace

void run_tasks(const Call& call, Work work, void (*run)(const void*, Task), const void* context) {
  // Waking the pool has a price.
  const int threads = work.rows * work.width > 2 * kChunk ? call.place.processors : 1;
  const int64_t bands = work.bands ? work.bands : std::min<int64_t>(work.rows, threads);
  const std::unique_ptr<float[]> scratch(new float[threads * work.scratch]);
  const auto run_band = [&](int64_t band, int thread) {
    float* own = scratch.get() + thread * work.scratch;
    const Task task{work.rows * band / bands, work.rows * (band + 1) / bands, band, own};
    if (work.result) {
      map_pages(work.result + task.first * work.width, work.result + task.last * work.width);
    }
    run(context, task);
  };
  if (threads == 1) {  // OpenMP would set up a team even for one.
    for (int64_t band = 0; band < bands; ++band) run_band(band, 0);
    return;
  }
  // Split as torch splits its own ops, so that a core finds its rows still in its cache.
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t band = 0; band < bands; ++band) run_band(band, omp_get_thread_num());
}

// Each band is a thread's task, and costs as much to add up as a row or two.
Partials partials_for(const Call& call, int sums, int64_t rows, int64_t width) {
  const int64_t most = std::min<int64_t>({rows * width / 65536, rows / 16, 128});
  const int64_t bands = most > 1 ? most + most % 2 : 1;  // an odd number would idle a thread
  return {bands, sums ? call.scratch(sums * bands * width) : nullptr};
}

}  // namespace apex_adapt::cpu
