// Thresholds over a row of logits, found by bisection. Nothing is sorted.
#define SLOTS 8

// Unsigned keys in the order of the floats.
inline uint key_of(float value) {
  const uint bits = as_type<uint>(value);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000u;
}

inline float value_of(uint key) {
  return as_type<float>((key >> 31) != 0 ? key & 0x7fffffffu : ~key);
}

inline uint scramble(uint x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// One thread's view of a row: every GROUP_THREADS-th logit, with the large ones in registers.
template <typename T>
struct Row {
  const device T* logits;
  int size;
  int first;
  Reducer reducer;
  float peak;
  float bound;  // all logits from here up are in some thread's slots
  float slots[SLOTS];

  // Over the logits of at least `floor_value`: their count, or at a temperature their mass.
  float measure(float floor_value, float temperature) const thread {
    const bool near = floor_value >= bound;
    const int count = near ? SLOTS : (size - first + GROUP_THREADS - 1) / GROUP_THREADS;
    float sum = 0.0f;
    for (int i = 0; i < count; i++) {
      const float value = near ? slots[i] : static_cast<float>(logits[first + i * GROUP_THREADS]);
      if (value >= floor_value && value > -INFINITY) {
        sum += temperature > 0.0f ? metal::precise::exp((value - peak) / temperature) : 1.0f;
      }
    }
    return reducer.sum(sum);
  }

  // The highest floor, from `lowest` up to the peak, whose measure is at least `wanted`.
  float threshold(float wanted, float temperature, float lowest) const thread {
    const bool near = bound > lowest && measure(bound, temperature) >= wanted;
    const uint enough = key_of(near ? bound : lowest);
    uint key = 0;
    for (int bit = 31; bit >= 0; bit--) {
      const uint trial = key | (1u << bit);
      if (trial <= enough || (trial <= key_of(peak) && measure(value_of(trial), temperature) >= wanted)) {
        key = trial;
      }
    }
    return value_of(key);
  }
};
