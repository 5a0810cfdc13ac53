// A persistent thread pool for jobs that last tens of microseconds.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "simd.h"

namespace mtplx {

class Pool {
 public:
  void grow(int threads) {
    std::lock_guard no_job(mutex_);
    for (; size_ < threads; size_++) std::thread([this, index = int(size_)] { worker_loop(index); }).detach();
  }

  int size() const { return size_; }

  // Runs body(first, last) over [0, count). Each thread has a share, which it runs in order, so that
  // it reads memory in one long run. Then it helps with the other shares, so a worker that loses its
  // core to another process delays only the range that it has claimed.
  template <class Body>
  void run(int count, const Body& body) {
    if (count <= 1 || size_ == 1) return body(0, count);
    std::lock_guard one_job(mutex_);
    body_ = &body;
    call_ = [](const void* body, int first, int last) { (*static_cast<const Body*>(body))(first, last); };
    unfinished_ = count;
    for (int64_t index = 0, shares = num_shares(); index < shares; index++) {
      shares_[index].range = Range{int(count * index / shares), int(count * (index + 1) / shares)};
    }
    job_++;
    if (sleepers_ > 0) job_.notify_all();
    work(0);
    for (int spins = 1; unfinished_ > 0; spins++) pause(spins);
  }

 private:
  // How long an idle worker spins before it sleeps. It is longer than the Python code between two
  // forward passes takes, so workers sleep only when the engine is idle.
  static constexpr auto kSpinTime = std::chrono::milliseconds(2);
  static constexpr int kMaxShares = 64;

  struct alignas(8) Range {
    int first, last;
  };
  struct alignas(64) Share {
    std::atomic<Range> range{Range{}};  // what no thread has claimed yet
  };

  static void pause(int spins) { spins % 256 ? relax() : std::this_thread::yield(); }

  int num_shares() const { return std::min<int>(size_, kMaxShares); }

  // A thread claims from the start of its own share, and from the end of the others. The last ranges
  // are short, so that the threads finish together.
  void work(int thread) {
    int done = 0;
    for (int step = 0, shares = num_shares(); step < shares; step++) {
      std::atomic<Range>& unclaimed = shares_[(thread + step) % shares].range;
      for (Range left = unclaimed; left.first < left.last;) {
        const int count = ceil_div(left.last - left.first, 4), split = step ? left.last - count : left.first + count;
        const Range before{left.first, split}, after{split, left.last};
        const Range claimed = step ? after : before;
        if (!unclaimed.compare_exchange_weak(left, step ? before : after)) continue;
        call_(body_, claimed.first, claimed.last);
        done += count;
        left = unclaimed;
      }
    }
    if (done) unfinished_ -= done;
  }

  void worker_loop(int thread) {
    for (unsigned seen = job_;; seen = wait_for_job_after(seen)) work(thread);
  }

  unsigned wait_for_job_after(unsigned seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; job_ == seen; spins++) {
      pause(spins);
      if (spins % 256 == 0 && std::chrono::steady_clock::now() > deadline) {
        sleepers_++;
        job_.wait(seen);
        sleepers_--;
      }
    }
    return job_;
  }

  std::mutex mutex_;
  std::atomic<int> size_{1}, sleepers_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  Share shares_[kMaxShares];
  alignas(64) std::atomic<unsigned> job_{0};
  alignas(64) std::atomic<int> unfinished_{0};
};

// Never destroyed: its workers outlive the interpreter.
inline Pool& pool() {
  static Pool* instance = new Pool;
  return *instance;
}

// Runs body(row) for each row, on one thread when there are too few to be worth sharing.
template <class Body>
void for_rows(int rows, const Body& body) {
  auto range = [&](int first, int last) {
    for (int row = first; row < last; row++) body(row);
  };
  rows < 8 ? range(0, rows) : pool().run(rows, range);
}

// Runs an [outer, inner] grid of tasks. Calls body(outer index, first, last) with ranges of inner indexes.
template <class Body>
void for_ranges(int outer, int inner, const Body& body) {
  if (!inner) return;
  pool().run(outer * inner, [&](int first, int last) {
    for (int index = first / inner, start = index * inner; start < last; index++, start += inner) {
      body(index, std::max(first - start, 0), std::min(last - start, inner));
    }
  });
}

}  // namespace mtplx
