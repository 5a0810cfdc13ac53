// A forged head's copy bonus. The reference implementation is ../copies.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace mtplx {

inline void favour_copies(const float* logits, std::span<const int32_t> ids, std::span<const int32_t> context,
                          std::span<const float> bonuses, size_t vocabulary, float* out) {
  static thread_local std::vector<uint8_t> levels;
  levels.assign(vocabulary, 0);
  auto level = [&](size_t token) -> uint8_t& { return levels[std::min(token, vocabulary - 1)]; };
  const size_t size = context.size();
  for (size_t at = 0; at < size; at++) {
    size_t matched = 0;
    while (matched < std::min(at, bonuses.size() - 2) && context[at - 1 - matched] == context[size - 1 - matched]) matched++;
    level(context[at]) = std::max<uint8_t>(level(context[at]), 1 + matched);
  }
  for (size_t i = 0; i < ids.size(); i++) out[i] = logits[i] + bonuses[level(ids[i])];
}

}  // namespace mtplx
