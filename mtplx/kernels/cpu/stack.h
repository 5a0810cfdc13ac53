// Attention layers in a row as one primitive, and the KV caches that they write.
#pragma once

#include "layer.h"
#include "primitive.h"

namespace mtplx {

using Layers = std::vector<std::shared_ptr<Layer>>;

// One sequence's KV cache: an array of pages for each layer, which kernels write in place.
//
// As inputs and outputs of a primitive, these arrays would cost a third of a millisecond in each pass.
// So one scalar stands for them in the graph, and orders the writes; see `last_write` in paged_cache.py.
struct PageBuffers : Shared<PageBuffers> {
  Arrays pages;
  std::vector<int> page_sizes;
  int num_pages = std::numeric_limits<int>::max();

  explicit PageBuffers(Arrays arrays) : pages(std::move(arrays)) {
    for (const mx::array& own : pages) {
      require(own.dtype() == mx::float16 && own.ndim() == 2, "a cache is a matrix in half precision");
      page_sizes.push_back(own.shape(1));
      num_pages = std::min(num_pages, own.shape(0));
    }
  }
};

// A sequence's part of a pass: its cache, and then the fields of its `Segment`.
using SequenceRows = std::tuple<std::shared_ptr<PageBuffers>, int, int, int, std::vector<int>, Blocks>;

// The sequences of one pass through attention layers.
class AttentionPass {
 public:
  void add(std::shared_ptr<PageBuffers> cache, Segment segment) {
    rows_ += segment.rows;
    caches_.push_back(std::move(cache)), segments_.push_back(std::move(segment));
  }

  size_t rows() const { return rows_; }

  const std::vector<Segment>& segments_in(size_t layer) {
    for (size_t i = 0; i < caches_.size(); i++) segments_[i].cache = caches_[i]->pages[layer].data<Half>();
    return segments_;
  }

 private:
  std::vector<std::shared_ptr<PageBuffers>> caches_;
  std::vector<Segment> segments_;
  size_t rows_ = 0;
};

class LayerStack : public Shared<LayerStack> {
 public:
  const Layers layers;

  explicit LayerStack(Layers all) : layers(std::move(all)) {
    require(!layers.empty(), "a stack needs a layer");
    for (const auto& layer : layers) {
      require(layer->key || layers.size() == 1, "a layer that reads another's cache runs alone");
      require(layer->width() == layers[0]->width(), "the layers differ in width");
      page_sizes_.push_back(layer->page_size());
      has_per_layer_inputs_ |= layer->per_layer_input.has_value();
    }
  }

  AttentionPass checked_pass(const mx::array& x, const std::vector<SequenceRows>& sequences) const {
    AttentionPass pass;
    for (const auto& [cache, offset, rows, position, pair_positions, blocks] : sequences) {
      require(cache->page_sizes == page_sizes_, "a cache does not match the layers");
      require(offset >= 0 && ceil_div(offset + rows, kPage) <= cache->num_pages, "a cache is too small");
      for (size_t i = 0; !pair_positions.empty() && i < layers.size(); i++) {
        require(pair_positions.size() == rows * layers[i]->rope.frequencies.size(),
                "each rotated pair of each row needs a position");
      }
      for (const auto& [start, stop] : blocks) require(start >= 0 && stop <= rows, "a block is out of range");
      pass.add(cache, {nullptr, offset, rows, position, pair_positions, blocks});
    }
    require(x.size() == pass.rows() * layers[0]->width(), "the sequences do not cover the input");
    return pass;
  }

  // Returns the last layer's output (empty if `fill_only`), the outputs of `aux_layers`, and the next
  // `last_writes` if it writes to the caches.
  Arrays call(const mx::array& x, const std::vector<SequenceRows>& sequences, const Arrays& last_writes,
              const Arrays& side_inputs, const std::vector<size_t>& aux_layers, bool fill_only) const {
    const bool writes = layers[0]->key != nullptr;
    require(!fill_only || (layers.size() == 1 && writes && aux_layers.empty()), "only a lone layer can skip its output");
    require(last_writes.size() == sequences.size(), "each cache needs its last write");
    for (size_t aux_layer : aux_layers) require(aux_layer < layers.size(), "an auxiliary layer is out of range");
    AttentionPass pass = checked_pass(x, sequences);
    const int side_layers = side_inputs.empty() ? 0 : side_inputs[0].shape(1);
    for (size_t i = 0; has_per_layer_inputs_ && i < layers.size(); i++) {
      const auto& wanted = layers[i]->per_layer_input;
      require(!wanted || (wanted->index < side_layers && side_inputs[0].size() == pass.rows() * side_layers * wanted->width()),
              "each row needs an input for each layer");
    }
    auto body = [stack = shared_from_this(), pass = std::move(pass), aux_layers, size = x.size(), side_layers,
                 fill_only](const Buffers& in, const Buffers& out) mutable {
      float* result = fill_only ? nullptr : out.at<float>(0);
      for (size_t index = 0; index < stack->layers.size(); index++) {
        stack->layers[index]->run(index ? result : in.at<float>(0), pass.segments_in(index), result,
                                  {in.at<float>(1), side_layers});
        for (size_t i = 0; i < aux_layers.size(); i++) {
          if (aux_layers[i] == index) std::copy_n(result, size, out.at<float>(1 + i));
        }
      }
    };
    const mx::array input = dense(x);
    Arrays inputs{input, side_layers ? dense(side_inputs[0]) : input};
    inputs.insert(inputs.end(), last_writes.begin(), last_writes.end());
    return Kernel::call("Layer", inputs, std::vector(1 + aux_layers.size(), fill_only ? mx::Shape{0} : x.shape()),
                        std::vector(1 + aux_layers.size(), mx::float32), std::move(body), writes ? last_writes.size() : 0);
  }

 private:
  std::vector<int> page_sizes_;
  bool has_per_layer_inputs_ = false;
};

}  // namespace mtplx
