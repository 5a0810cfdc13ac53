// The gated delta rule and stacks of hybrid layers as MLX primitives, and their Python bindings.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "delta_layer.h"
#include "stack.h"

namespace mtplx {

using DeltaLayers = std::vector<std::shared_ptr<DeltaLayer>>;

// The recurrence alone; see `replay_and_run` in ../recurrence.py. `replay` may have no rows.
// Returns the output, the next tail and the next state.
inline Arrays run_delta(const mx::array& tail, const mx::array& state, const mx::array& replay, const mx::array& inputs,
                        const mx::array& conv_weights, const mx::array& log_rate, const mx::array& a_bias,
                        int key_heads, bool advances) {
  Delta rule{key_heads, state.shape(-1), state.shape(-3), state.shape(-2), conv_weights.shape(0), inputs.shape(1)};
  const int rows = inputs.shape(0), replayed = replay.shape(0), heads = rule.value_heads;
  require(rule.is_valid() && tail.size() == rule.tail_size() && replay.shape(1) == rule.row_width &&
              conv_weights.shape(1) == rule.channels() && log_rate.shape(0) == heads && a_bias.shape(0) == heads,
          "the recurrence's shapes do not match");
  auto body = [rule, rows, replayed, advances](const Buffers& in, const Buffers& out) mutable {
    auto at = [&](int i) { return in.at<float>(i); };
    rule.conv_weights = at(4), rule.log_rate = at(5), rule.a_bias = at(6);
    const size_t stride = rule.row_width;
    const DeltaPass pass{at(0),  at(1),  out.at<float>(1), out.at<float>(2), at(2),    at(3),
                         stride, stride, replayed,         rows,             advances, out.at<float>(0)};
    pool().run(rule.key_heads, [&](int first, int last) {
      for (int head = first; head < last; head++) rule.run(pass, head);
    });
  };
  Arrays arrays{tail, state, replay, inputs, conv_weights, log_rate, a_bias};
  for (mx::array& array : arrays) array = dense(array);
  return Kernel::call("Delta", arrays, {{rows, heads, rule.value_dim}, tail.shape(), state.shape()},
                      std::vector(3, mx::float32), body);
}

inline std::vector<float> floats_of(const mx::array& x) {
  const mx::array values = evaluated(x);
  return {values.data<float>(), values.data<float>() + values.size()};
}

// `columns` has a list for each projection; see `DeltaLayer::Projection`. `parameters` are the gains
// of the input norm and the gated norm, the convolution's weights [taps, channels], log_rate and a_bias.
inline std::shared_ptr<DeltaLayer> make_delta_layer(const std::vector<Weights>& projections,
                                                    const std::vector<std::vector<int>>& columns, Weights output,
                                                    std::shared_ptr<Mlp> mlp, const Arrays& parameters, int key_heads,
                                                    int key_dim, float eps) {
  require(parameters.size() == 5 && columns.size() == projections.size(), "a gated delta layer's parts are missing");
  auto layer = std::make_shared<DeltaLayer>();
  layer->output = output, layer->mlp = mlp, layer->eps = eps;
  layer->input_gain = floats_of(parameters[0]), layer->output_gain = floats_of(parameters[1]);
  layer->conv_weights = floats_of(parameters[2]);
  layer->log_rate = floats_of(parameters[3]), layer->a_bias = floats_of(parameters[4]);
  const int heads = layer->log_rate.size(), value_dim = layer->output_gain.size(), width = layer->width();
  const int row_width = parameters[2].shape(1) + heads * value_dim + 2 * heads;
  layer->rule = {key_heads, key_dim, heads, value_dim, parameters[2].shape(0), row_width,
                 layer->conv_weights.data(), layer->log_rate.data(), layer->a_bias.data()};
  bool fits = layer->rule.is_valid() && layer->rule.channels() == parameters[2].shape(1) && value_dim % kLanes == 0 &&
              parameters[4].shape(0) == heads && output->inputs == heads * value_dim && output->outputs == width &&
              mlp->width() == width;
  for (size_t i = 0; i < projections.size(); i++) {
    fits = fits && projections[i]->inputs == width && columns[i].size() == size_t(projections[i]->outputs);
    for (int column : columns[i]) fits = fits && column >= 0 && column < row_width;
    layer->projections.push_back({projections[i], columns[i]});
  }
  require(fits, "the gated delta layer's shapes do not match");
  return layer;
}

// A sequence's recurrent arrays, which are its tails, its states and its pending rows, are
// neighbours among a primitive's inputs, and likewise among its outputs.
constexpr int kRecurrentArrays = 3;

inline void check_recurrent(const DeltaLayers& layers, const mx::array* arrays, int replayed) {
  const size_t depth = layers.size();
  for (const auto& layer : layers) {
    const Delta& rule = layer->rule;
    require(arrays[0].size() == depth * rule.tail_size() && arrays[1].size() == depth * rule.state_size() &&
                replayed >= 0 && arrays[2].size() >= replayed * depth * rule.row_width &&
                rule.row_width == layers[0]->rule.row_width,
            "a recurrent state does not match its layers");
  }
}

// Runs only the recurrence of some layers over the rows in `replay`. Returns the next tails and states.
inline Arrays replay_layers(const DeltaLayers& layers, const mx::array& tails, const mx::array& states,
                            const mx::array& replay) {
  const Arrays inputs{dense(tails), dense(states), dense(replay)};
  check_recurrent(layers, inputs.data(), replay.shape(0));
  auto body = [layers, replayed = replay.shape(0)](const Buffers& in, const Buffers& out) {
    const DeltaSequence sequence{0, replayed, true, in.at<float>(0), in.at<float>(1), in.at<float>(2),
                                 out.at<float>(0), out.at<float>(1)};
    pool().run(layers.size(), [&](int first, int last) {
      for (int index = first; index < last; index++) {
        const Delta& rule = layers[index]->rule;
        for (int head = 0; head < rule.key_heads; head++) rule.run(sequence.pass(rule, index, layers.size()), head);
      }
    });
  };
  return Kernel::call("Delta", inputs, {tails.shape(), states.shape()}, {mx::float32, mx::float32}, body);
}

// Gated delta layers and attention layers in any order, which run as one primitive.
class HybridStack : public Shared<HybridStack> {
 public:
  // Each sequence's rows, how many pending rows it replays, and whether its state advances.
  using Progress = std::vector<std::tuple<int, int, bool>>;

  HybridStack(DeltaLayers recurrent, const Layers& attention, std::vector<bool> is_recurrent)
      : recurrent_(std::move(recurrent)), is_recurrent_(std::move(is_recurrent)) {
    if (!attention.empty()) attention_.emplace(attention);
    require(!recurrent_.empty() && size_t(std::ranges::count(is_recurrent_, true)) == recurrent_.size() &&
                is_recurrent_.size() == recurrent_.size() + attention.size(),
            "each layer needs a place in the stack");
  }

  // `states` has each sequence's recurrent arrays, and the rest is as for `LayerStack`. Returns the
  // last layer's output, the outputs of `aux_layers`, the next recurrent arrays, and the next `last_writes`.
  Arrays call(const mx::array& x, const Progress& progress, const Arrays& states,
              const std::vector<SequenceRows>& sequences, const Arrays& last_writes,
              const std::vector<size_t>& aux_layers) const {
    require(last_writes.size() == sequences.size(), "each cache needs its last write");
    require(states.size() == kRecurrentArrays * progress.size(), "each sequence needs a recurrent state");
    for (size_t aux_layer : aux_layers) require(aux_layer < is_recurrent_.size(), "an auxiliary layer is out of range");
    Pass pass{{}, {}, aux_layers, x.size()};
    size_t total = 0;
    std::vector<mx::Shape> shapes(1 + aux_layers.size(), x.shape());
    for (const mx::array* own = states.data(); const auto& [rows, replayed, advances] : progress) {
      check_recurrent(recurrent_, own, replayed);
      pass.sequences.push_back({rows, replayed, advances}), total += rows;
      const mx::Shape pending{advances ? 0 : rows, int(recurrent_.size()) * recurrent_[0]->rule.row_width};
      shapes.insert(shapes.end(), {own[0].shape(), own[1].shape(), pending});
      own += kRecurrentArrays;
    }
    for (const auto& layer : recurrent_) require(x.size() == total * layer->width(), "the sequences do not cover the input");
    if (attention_) pass.attention = attention_->checked_pass(x, sequences);
    Arrays inputs{dense(x)};
    for (const mx::array& array : states) inputs.push_back(dense(array));
    inputs.insert(inputs.end(), last_writes.begin(), last_writes.end());
    auto body = [stack = shared_from_this(), pass](const Buffers& in, const Buffers& out) mutable { stack->run(pass, in, out); };
    return Kernel::call("Layer", inputs, shapes, std::vector(shapes.size(), mx::float32), body, last_writes.size());
  }

 private:
  struct Pass {
    std::vector<DeltaSequence> sequences;
    AttentionPass attention;
    std::vector<size_t> aux_layers;
    size_t size;  // of x
  };

  void run(Pass& pass, const Buffers& in, const Buffers& out) const {
    int input = 1, output = 1 + pass.aux_layers.size();
    for (DeltaSequence& own : pass.sequences) {
      for (const float** array : {&own.tails, &own.states, &own.replay}) *array = in.at<float>(input++);
      for (float** array : {&own.next_tails, &own.next_states, &own.pending}) *array = out.at<float>(output++);
    }
    float* result = out.at<float>(0);
    for (size_t index = 0, recurrent = 0, attention = 0; index < is_recurrent_.size(); index++) {
      const float* x = index ? result : in.at<float>(0);
      if (is_recurrent_[index]) {
        recurrent_[recurrent]->run(x, pass.sequences, recurrent, recurrent_.size(), result);
        recurrent++;
      } else {
        attention_->layers[attention]->run(x, pass.attention.segments_in(attention), result);
        attention++;
      }
      for (size_t i = 0; i < pass.aux_layers.size(); i++) {
        if (pass.aux_layers[i] == index) std::copy_n(result, pass.size, out.at<float>(1 + i));
      }
    }
  }

  DeltaLayers recurrent_;
  std::optional<LayerStack> attention_;
  std::vector<bool> is_recurrent_;  // for each layer in turn
};

inline void add_delta(nanobind::module_& module) {
  module.def("delta", run_delta);
  module.def("delta_layer", make_delta_layer);
  module.def("replay_layers", replay_layers);
  module.def("hybrid_stack", [](DeltaLayers recurrent, Layers attention, std::vector<bool> is_recurrent) {
    return std::make_shared<HybridStack>(recurrent, attention, is_recurrent);
  });
  nanobind::class_<DeltaLayer>(module, "DeltaLayer");
  nanobind::class_<HybridStack>(module, "HybridStack").def("__call__", &HybridStack::call);
}

}  // namespace mtplx
