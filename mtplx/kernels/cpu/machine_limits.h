// The machine's two limits on a forward pass: how fast the pool's threads can read memory, and how
// fast they can multiply and add 16-bit integers. Each function times one trial.
#pragma once

#include "dots.h"

namespace mtplx {

// The seconds that the pool takes to run body(task) for each of `tasks`.
template <class Body>
double time_tasks(int tasks, const Body& body) {
  const auto started = std::chrono::steady_clock::now();
  pool().run(tasks, [&](int first, int last) {
    for (int task = first; task < last; task++) body(task);
  });
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

// Makes the compiler compute `value`, and forget what it knows of memory.
template <class Value>
inline void keep(const Value& value) {
  asm volatile("" : : "r"(&value) : "memory");
}

// A buffer in huge pages, as the weights are.
class BandwidthProbe {
 public:
  explicit BandwidthProbe(int mebibytes) : chunks_(mebibytes), arena_(mebibytes * kChunk) {
    // Until they are written, all pages are the same page of zeros, which stays in the CPU's cache.
    time_tasks(chunks_, [&](int chunk) { std::memset(arena_.data() + chunk * kChunk, 1 + chunk % 255, kChunk); });
  }

  // Each thread reads `streams` places at once, and prefetches `ahead` bytes beyond each.
  double bytes_per_second(int streams, size_t ahead) const {
    const size_t length = kChunk / streams / kCacheLine * kCacheLine;
    const double seconds = time_tasks(chunks_, [&](int chunk) {
      const uint8_t* start = arena_.data() + chunk * kChunk;
      Ints seen{};
      for (const uint8_t* line = start; line < start + length; line += kCacheLine) {
        for (int stream = 0; stream < streams; stream++) {
          const uint8_t* at = line + stream * length;
          __builtin_prefetch(at + ahead);
          seen |= load<Ints>(at) | load<Ints>(at + sizeof(Ints));
        }
      }
      keep(Ints(seen));
    });
    return double(chunks_) * streams * length / seconds;
  }

 private:
  static constexpr size_t kChunk = 1 << 20;
  const int chunks_;
  const Arena arena_;
};

// The matmul's innermost loop with nothing to unpack, scale or fetch: the weights and the sums stay
// in registers, and the activations in the L1 cache. Returns the number of multiply-adds.
[[gnu::flatten]] inline double multiply_add_burst() {
  constexpr int kRows = kTileRows - 1, kBlocks = 16, kRepeats = 64;
  CodeBlock codes[kBlocks][kRows] = {};
  StepWeights stored[kParts] = {}, weights[kParts];
  keep(stored);
  unrolled<kParts>([&](int part) { weights[part] = stored[part]; });
  Dots<kRows> dots;
  for (int repeat = 0; repeat < kRepeats; repeat++) {
    keep(codes);
    for (const CodeBlock* rows : codes) {
      // On every machine a step takes four bytes of a row's codes.
      for (size_t byte = 0; byte < sizeof(CodeBlock); byte += 4) {
        dots.add([&](int part) { return weights[part]; },
                 [&](int row) { return reinterpret_cast<const char*>(rows + row) + byte; }, add_step);
      }
    }
  }
  wide::Ints total{};
  dots.for_each([&](wide::Ints sum, int, int) { total += sum; });
  keep(wide::Ints(total));
  return double(kRepeats) * kBlocks * kCodeBlock * kRows * kPanel;
}

inline double multiply_adds_per_second() {
  const int tasks = 128 * pool().size();
  std::atomic<int64_t> done{0};
  const double seconds = time_tasks(tasks, [&](int) { done += multiply_add_burst(); });
  return done / seconds;
}

}  // namespace mtplx
