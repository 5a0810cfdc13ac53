// The gated delta rule with its convolution. It first replays the rows that the last round kept,
// then runs the fresh ones, and writes the state once: after the fresh rows if ADVANCES, and
// otherwise before them. A row begins with the convolution's input, and ends with a and b.
//
// A SIMD group holds VALUES rows of one head's state [value_dim, KEY_DIM], spread over its lanes.
constexpr int VALUES = 8;
constexpr int PER_LANE = KEY_DIM / SIMD_WIDTH;
constexpr int SLOTS = 2 * PER_LANE + 1;  // this lane's channels: query, key, then one value
const int kept = REPLAYS ? replay_shape[0] : 0;
const int total = kept + fresh_shape[0];
const int stored = ADVANCES ? total : kept;
const int width = fresh_shape[1];
const int channels = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM;
const int lane = thread_index_in_simdgroup;
const int first_value = thread_position_in_grid.y * VALUES;
const int head = thread_position_in_grid.z;
const int key_start = head / (VALUE_HEADS / KEY_HEADS) * KEY_DIM + lane * PER_LANE;
const int state_start = (head * VALUE_DIM + first_value) * KEY_DIM + lane * PER_LANE;
const bool first_of_key_head = first_value == 0 && head % (VALUE_HEADS / KEY_HEADS) == 0;

int channel[SLOTS];
for (int i = 0; i < PER_LANE; i++) {
  channel[i] = key_start + i;
  channel[PER_LANE + i] = KEY_HEADS * KEY_DIM + key_start + i;
}
channel[SLOTS - 1] = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + first_value + lane % VALUES;

float window[SLOTS][TAPS - 1];
for (int s = 0; s < SLOTS; s++) {
  for (int j = 0; j < TAPS - 1; j++) {
    window[s][j] = static_cast<float>(tail[j * channels + channel[s]]);
  }
}
float memory[VALUES][PER_LANE];
for (int v = 0; v < VALUES; v++) {
  for (int i = 0; i < PER_LANE; i++) {
    memory[v][i] = state[state_start + v * KEY_DIM + i];
  }
}
const float rate = metal::precise::exp(static_cast<float>(log_rate[head]));

for (int t = 0; t <= total; t++) {
  if (t == stored) {
    for (int v = 0; v < VALUES; v++) {
      for (int i = 0; i < PER_LANE; i++) {
        next_state[state_start + v * KEY_DIM + i] = memory[v][i];
      }
    }
    for (int s = 0; s < SLOTS; s++) {
      const bool owner = s < SLOTS - 1 ? first_of_key_head : lane < VALUES;
      for (int j = 0; owner && j < TAPS - 1; j++) {
        next_tail[j * channels + channel[s]] = static_cast<T>(window[s][j]);
      }
    }
  }
  if (t == total) {
    break;
  }
  const bool replays = t < kept;
  const int row = replays ? t : t - kept;

  float mixed[SLOTS];
  for (int s = 0; s < SLOTS; s++) {
    const int at = row * width + channel[s];
    const float newest = replays ? static_cast<float>(replay[at]) : static_cast<float>(fresh[at]);
    float sum = newest * static_cast<float>(taps[channel[s] * TAPS + TAPS - 1]);
    for (int j = 0; j < TAPS - 1; j++) {
      sum += window[s][j] * static_cast<float>(taps[channel[s] * TAPS + j]);
    }
    for (int j = 0; j < TAPS - 2; j++) {
      window[s][j] = window[s][j + 1];
    }
    window[s][TAPS - 2] = newest;
    mixed[s] = sum * logistic(sum);
  }
  float query_squares = 0.0f;
  float key_squares = 0.0f;
  for (int i = 0; i < PER_LANE; i++) {
    query_squares += mixed[i] * mixed[i];
    key_squares += mixed[PER_LANE + i] * mixed[PER_LANE + i];
  }
  const float query_scale = metal::precise::rsqrt((simd_sum(query_squares) + 1e-6f) * KEY_DIM);
  const float key_scale = metal::precise::rsqrt(simd_sum(key_squares) + 1e-6f);

  const int a_at = (row + 1) * width - 2 * VALUE_HEADS + head;
  const int b_at = a_at + VALUE_HEADS;
  const float a = replays ? static_cast<float>(replay[a_at]) : static_cast<float>(fresh[a_at]);
  const float b = replays ? static_cast<float>(replay[b_at]) : static_cast<float>(fresh[b_at]);
  const float shifted = a + static_cast<float>(a_bias[head]);
  const float softplus = metal::max(shifted, 0.0f) + log1p(metal::precise::exp(-metal::abs(shifted)));
  const float decay = metal::precise::exp(-rate * softplus);
  const float strength = logistic(b);

  for (int v = 0; v < VALUES; v++) {
    float recalled = 0.0f;
    for (int i = 0; i < PER_LANE; i++) {
      memory[v][i] *= decay;
      recalled += memory[v][i] * mixed[PER_LANE + i];
    }
    const float value = simd_shuffle(mixed[SLOTS - 1], static_cast<ushort>(v));
    const float change = (value - simd_sum(recalled) * key_scale) * strength * key_scale;
    float read = 0.0f;
    for (int i = 0; i < PER_LANE; i++) {
      memory[v][i] += mixed[PER_LANE + i] * change;
      read += memory[v][i] * mixed[i];
    }
    read = simd_sum(read) * query_scale;
    if (!replays && lane == 0) {
      y[(row * VALUE_HEADS + head) * VALUE_DIM + first_value + v] = static_cast<T>(read);
    }
  }
}
