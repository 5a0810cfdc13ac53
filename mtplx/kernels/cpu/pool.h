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
    for (; size_ < threads; size_++) std::thread([this] { worker_loop(); }).detach();
  }

  int size() const { return size_; }

  // Runs body(first, last) over [0, count). Threads claim ranges as they become free, so a
  // worker that loses its core to another process delays only the range that it has claimed.
  template <class Body>
  void run(int count, const Body& body) {
    if (count <= 1 || size_ == 1) return body(0, count);
    std::lock_guard one_job(mutex_);
    body_ = &body;
    call_ = [](const void* body, int first, int last) { (*static_cast<const Body*>(body))(first, last); };
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) unclaimed_.notify_all();
    work();
    for (int spins = 1; unfinished_ > 0; spins++) pause(spins);
  }

 private:
  // How long an idle worker spins before it sleeps. It is longer than the Python code between two
  // forward passes takes, so workers sleep only when the engine is idle.
  static constexpr auto kSpinTime = std::chrono::milliseconds(2);

  static void pause(int spins) { spins % 256 ? relax() : std::this_thread::yield(); }

  void work() {
    for (int left = unclaimed_; left > 0;) {
      // The first ranges are long, which suits the memory prefetcher. The last are short, so that
      // the threads finish together.
      int claimed = ceil_div(left, 2 * size_);
      if (!unclaimed_.compare_exchange_weak(left, left - claimed)) continue;
      call_(body_, count_ - left, count_ - left + claimed);
      unfinished_ -= claimed;
      left = unclaimed_;
    }
  }

  void worker_loop() {
    for (;;) {
      auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 1; unclaimed_ == 0; spins++) {
        pause(spins);
        if (spins % 256 == 0 && std::chrono::steady_clock::now() > deadline) {
          sleepers_++;
          unclaimed_.wait(0);
          sleepers_--;
          break;
        }
      }
      work();
    }
  }

  std::mutex mutex_;
  std::atomic<int> size_{1}, sleepers_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  int count_ = 0;
  alignas(64) std::atomic<int> unclaimed_{0};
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

}  // namespace mtplx
