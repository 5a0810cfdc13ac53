// A whole pre-norm decoder layer: RMS norms, RoPE, grouped-query attention and an MLP.
// Without its optional parts it is Llama's layer. With them it is Mistral's, Qwen's or Gemma's.
#pragma once

#include <optional>

#include "attention.h"
#include "gemma.h"
#include "mlp.h"
#include "rope.h"

namespace mtplx {

// Adds `count` values of a bias, from `first` on. An empty bias adds nothing.
inline void add_bias(const std::vector<float>& bias, int first, int count, float* x) {
  if (bias.empty()) return;
  for (int i = 0; i < count; i++) x[i] += bias[first + i];
}

using Blocks = std::vector<std::tuple<int, int>>;  // the first row of each, and the row after its last

// The rows of one sequence, which follow the first `offset` entries of its cache. `position` is
// the first row's, for RoPE.
struct Segment {
  Half* cache;
  int offset, rows, position;
  std::vector<int> pair_positions = {};  // [rows, rotated pairs] under multimodal RoPE, or else empty
  Blocks blocks = {};                    // of an image's rows, which may attend to each other
};

// What a row of an image sees of that image.
enum class ImageAttention { kCausal, kBothWaysInWindow, kBothWays };

// The inputs that Gemma gives its layers beside the residual stream: [rows, layers, width].
struct SideInput {
  const float* values = nullptr;
  int layers = 0;
};

struct Layer : Shared<Layer> {
  // Without `value`, the values come from the keys' projection. Without `key` too, the layer attends
  // to a cache in which another layer has already put these rows.
  Weights query, key, value, output;
  std::shared_ptr<Mlp> mlp;
  std::vector<float> attention_gain;
  // The gains of the norms after each projection, and its biases. Each is empty if there is none.
  std::vector<float> query_gain, key_gain, value_gain, output_gain;
  std::vector<float> query_bias, key_bias, value_bias, output_bias;
  Rope rope;
  int heads, kv_heads;
  float eps, query_scale;
  int window = 0;  // how many entries a row sees, its own included, or 0 for all
  ImageAttention image_attention = ImageAttention::kCausal;
  std::optional<PerLayerInput> per_layer_input = {};
  float output_scale = 1;  // of the whole residual stream

  int head_dim() const { return output->inputs / heads; }
  int width() const { return query->inputs; }
  int page_size() const { return 2 * kPage * kv_heads * head_dim(); }

  // x and out are [rows, width], and may be the same. Without `out`, only the caches are filled.
  void run(const float* x, const std::vector<Segment>& segments, float* out, SideInput side = {}) const {
    static thread_local Scratch reused;
    Scratch& s = reused;  // the pool's threads must see this thread's
    place_rows(segments, s);
    project(x, s, out != nullptr);
    const float* rotations = s.rotations.of(rope, s.angles);
    // The work is split by KV head first, since one head's keys for neighbouring rows share cache lines.
    for_ranges(kv_heads, s.rows(), [&](int kv_head, int first, int last) {
      for (int row = first; row < last; row++) {
        const float* rotation = rotations + size_t(row) * 2 * rope.pairs();
        if (key) cache_key_and_value(row, kv_head, rotation, s);
        if (out) prepare_queries(row, kv_head, rotation, s);
      }
    });
    if (!out) return;
    attention(segments, s);
    add_projection(*output, s.input, output_gain, eps, x, out);
    for (size_t row = 0; row < s.slots.size(); row++) add_bias(output_bias, 0, width(), out + row * width());
    mlp->add_to(out, s.rows());
    if (per_layer_input) per_layer_input->add_to(out, s.rows(), side.values, side.layers, eps);
    if (output_scale == 1) return;
    for_rows(s.rows(), [&](size_t row) { scale(width(), output_scale, out + row * width(), out + row * width()); });
  }

 private:
  struct RowSlot {
    Half* cache;
    int slot;
    int first_seen, visible;  // it attends to the slots from the first up to the second
  };

  struct Scratch {
    std::vector<RowSlot> slots;  // one for each row
    std::vector<float> angles;   // [rows, rotated pairs]
    Rotations rotations;
    NormedInput normed;            // the input of the key, value and query projections
    std::vector<float> projected;  // [rows, keys + values + queries]
    std::vector<float> mixed;      // [rows, heads * head_dim]: the result of attention
    Activations input;             // the input of the output projection
    int rows() const { return slots.size(); }
  };

  int kv_width() const { return key ? key->outputs : 0; }
  size_t projected_width() const { return 2 * kv_width() + query->outputs; }

  // In a layer with an output gate, each head's query is followed by its gate.
  float* query_of(Scratch& s, int row, int head) const {
    return &s.projected[row * projected_width() + 2 * kv_width() + head * (query->outputs / heads)];
  }

  RowSlot slot_of(const Segment& segment, int row) const {
    const int slot = segment.offset + row;
    RowSlot placed{segment.cache, slot, window ? std::max(0, slot + 1 - window) : 0, slot + 1};
    for (const auto& [start, stop] : segment.blocks) {
      if (image_attention == ImageAttention::kCausal || row < start || row >= stop) continue;
      placed.visible = segment.offset + stop;
      if (image_attention == ImageAttention::kBothWays) {
        placed.first_seen = std::min(placed.first_seen, segment.offset + start);
      }
    }
    return placed;
  }

  void place_rows(const std::vector<Segment>& segments, Scratch& s) const {
    const int pairs = rope.pairs();
    s.slots.clear(), s.angles.clear();
    for (const Segment& segment : segments) {
      s.angles.resize(s.angles.size() + size_t(segment.rows) * pairs);
      for (int row = 0; row < segment.rows; row++) {
        float* angles = s.angles.data() + s.slots.size() * pairs;
        for (int i = 0; i < pairs; i++) {
          const bool is_text = segment.pair_positions.empty();
          angles[i] = (is_text ? segment.position + row : segment.pair_positions[row * pairs + i]) * rope.frequencies[i];
        }
        s.slots.push_back(slot_of(segment, row));
      }
    }
  }

  void project(const float* x, Scratch& s, bool with_queries) const {
    std::vector<const Matrix*> matrices;
    for (const Matrix* m : {key.get(), value.get(), with_queries ? query.get() : nullptr}) {
      if (m) matrices.push_back(m);
    }
    s.normed.set(x, s.rows(), attention_gain, eps, matrices);
    float* projected = reserve(s.projected, s.rows() * projected_width());
    s.normed.project([&](int which, int panel, int row, int count, const PanelResult& result) {
      const int column = (matrices[which] == query.get() ? 2 : which) * kv_width() + panel * kPanel;
      for (int r = 0; r < count; r++) {
        std::memcpy(projected + (row + r) * projected_width() + column, result[r], sizeof result[r]);
      }
    });
  }

  void cache_key_and_value(int row, int kv_head, const float* rotation, Scratch& s) const {
    const int dim = head_dim(), first = kv_head * dim;
    float *k = &s.projected[row * projected_width() + first], *v = k + kv_width();
    add_bias(key_bias, first, dim, k);
    if (!value) std::copy_n(k, dim, v);
    add_bias(value_bias, first, dim, v);
    if (!key_gain.empty()) rms_norm(k, key_gain, eps, k);
    if (!value_gain.empty()) rms_norm(v, value_gain, eps, v);
    rope.rotate(rotation, k);
    HeadCache(s.slots[row].cache, kv_head, kv_heads, dim).write(s.slots[row].slot, k, v);
  }

  // Prepares the queries that attend to one KV head.
  void prepare_queries(int row, int kv_head, const float* rotation, Scratch& s) const {
    const int count = heads / kv_heads, width_with_gate = query->outputs / heads;
    for (int head = kv_head * count; head < (kv_head + 1) * count; head++) {
      float* q = query_of(s, row, head);
      add_bias(query_bias, head * width_with_gate, width_with_gate, q);
      if (!query_gain.empty()) rms_norm(q, query_gain, eps, q);
      rope.rotate(rotation, q);
      scale(head_dim(), query_scale, q, q);
    }
  }

  // Computes attention, and leaves the result in s.input for the output projection.
  void attention(const std::vector<Segment>& segments, Scratch& s) const {
    const int dim = head_dim(), queries_per_kv_head = heads / kv_heads;
    const bool gated = query->outputs > heads * dim;
    float* mixed = reserve(s.mixed, size_t(s.rows()) * heads * dim);
    struct Tile {
      int first_row, kv_head, first, count;  // `first` counts queries: row by row, then head by head
    };
    std::vector<Tile> tiles;
    // A model with one KV head may have a single full tile, which would leave the other threads idle.
    const int tile_queries = std::clamp(s.rows() * heads / pool().size(), 1, kTileQueries);
    int first_row = 0;
    for (const Segment& segment : segments) {
      for (int head = 0, queries = segment.rows * queries_per_kv_head; head < kv_heads; head++) {
        for (int first = 0; first < queries; first += tile_queries) {
          tiles.push_back({first_row, head, first, std::min(tile_queries, queries - first)});
        }
      }
      first_row += segment.rows;
    }
    pool().run(tiles.size(), [&](int first, int last) {
      for (const Tile* tile = tiles.data() + first; tile < tiles.data() + last; tile++) {
        Query queries[kTileQueries];
        for (int i = 0; i < tile->count; i++) {
          int row = tile->first_row + (tile->first + i) / queries_per_kv_head;
          int head = tile->kv_head * queries_per_kv_head + (tile->first + i) % queries_per_kv_head;
          const RowSlot& slot = s.slots[row];
          queries[i] = {query_of(s, row, head), mixed + (size_t(row) * heads + head) * dim, slot.visible, slot.first_seen};
        }
        HeadCache cache(s.slots[tile->first_row].cache, tile->kv_head, kv_heads, dim);
        with_constant<kTileQueries>(tile->count, [&]<int Count>() { attend<Count>(cache, queries); });
        for (const Query* q = queries; gated && q < queries + tile->count; q++) {
          for (int d = 0; d < dim; d += kLanes) {
            store(q->out + d, load<Floats>(q->out + d) * sigmoid(load<Floats>(q->vector + dim + d)));
          }
        }
      }
    });
    s.input.set(mixed, s.rows(), *output);
  }
};

}  // namespace mtplx
