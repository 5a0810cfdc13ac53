// Each row's token and confidence, as ../sampling.py defines them. One threadgroup takes one row.
// `shares` holds temperature, top-p and min-p, and `whole` top-k and the noise key, row by row.
threadgroup float partial[SIMD_GROUPS];
const int row_index = threadgroup_position_in_grid.y;
const float temperature = shares[3 * row_index];
const float top_p = shares[3 * row_index + 1];
const float min_p = shares[3 * row_index + 2];
const uint top_k = whole[3 * row_index];

Row<T> row;
row.size = logits_shape[1];
row.logits = logits + static_cast<size_t>(row_index) * row.size;
row.first = thread_index_in_threadgroup;
row.reducer.partial = partial;
row.reducer.simd_group = simdgroup_index_in_threadgroup;
row.reducer.lane = thread_index_in_simdgroup;

float own_peak = -INFINITY;
for (int i = row.first; i < row.size; i += GROUP_THREADS) {
  own_peak = metal::max(own_peak, static_cast<float>(row.logits[i]));
}
row.peak = row.reducer.greatest(own_peak);

// At least 64 logits are as large as the 64th of the threads' own peaks, and seldom many more.
for (int s = 0; s < SLOTS; s++) {
  row.slots[s] = s == 0 ? own_peak : -INFINITY;
}
row.bound = -INFINITY;
const float bound = row.threshold(64.0f, 0.0f, -INFINITY);
int found = 0;
for (int i = row.first; i < row.size; i += GROUP_THREADS) {
  const float value = static_cast<float>(row.logits[i]);
  if (value >= bound && value > -INFINITY) {
    row.slots[metal::min(found, SLOTS - 1)] = value;
    found++;
  }
}
row.bound = row.reducer.greatest(static_cast<float>(found)) <= SLOTS ? bound : INFINITY;

const float tenth = row.threshold(10.0f, 0.0f, -INFINITY);
const float surplus = metal::max(row.measure(tenth, 0.0f) - 10.0f, 0.0f);  // ties with the tenth
const float top_mass = row.measure(tenth, 1.0f) - surplus * metal::precise::exp(tenth - row.peak);

float cutoff = row.peak;
if (temperature > 0.0f) {
  cutoff = top_k > 0 ? row.threshold(static_cast<float>(top_k), 0.0f, -INFINITY) : -INFINITY;
  if (top_p < 1.0f) {
    cutoff = row.threshold(top_p * row.measure(cutoff, temperature), temperature, cutoff);
  }
  // Noise lies within (-2.82, 16.64), so a token 20 below the peak cannot win.
  const float depth = min_p > 0.0f ? metal::max(metal::precise::log(min_p), -20.0f) : -20.0f;
  cutoff = metal::max(cutoff, row.peak + temperature * depth);
}

float best = -INFINITY;
int best_column = 0;
for (int i = row.first; i < row.size; i += GROUP_THREADS) {
  const float value = static_cast<float>(row.logits[i]);
  if (value >= cutoff) {
    float score = 0.0f;
    if (temperature > 0.0f) {
      const uint id = MAPPED ? static_cast<uint>(ids[i]) : static_cast<uint>(i);
      const uint noise = scramble(scramble(id ^ whole[3 * row_index + 1]) + whole[3 * row_index + 2]);
      const float share = (static_cast<float>(noise >> 9) + 0.5f) / 8388608.0f;
      score = (value - row.peak) / temperature - metal::precise::log(-metal::precise::log(share));
    }
    if (score > best) {
      best = score;
      best_column = i;
    }
  }
}
// Of equal scores the first column wins. A float holds any column exactly.
const float winning = row.reducer.greatest(best);
const float negated = row.reducer.greatest(best == winning ? -static_cast<float>(best_column) : -INFINITY);
if (row.first == 0) {
  const int column = static_cast<int>(-negated);
  tokens[row_index] = MAPPED ? static_cast<int>(ids[column]) : column;
  confidence[row_index] = 1.0f / top_mass;
}
