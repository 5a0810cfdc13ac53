// Python's way to build a `Layer`, and a stack of them.
#pragma once

#include <nanobind/nanobind.h>

#include "stack.h"

namespace mtplx {

using FloatLists = std::vector<std::vector<float>>;

// Each of `matrices`, `gains` and `biases` has the query's, the key's, the value's and the output's.
inline std::shared_ptr<Layer> make_layer(const std::vector<std::optional<Weights>>& matrices, const FloatLists& gains,
                                         const FloatLists& biases, const std::vector<float>& attention_gain,
                                         std::shared_ptr<Mlp> mlp,
                                         const std::tuple<std::vector<float>, float, bool>& rope, int heads,
                                         int kv_heads, float eps, std::optional<float> query_scale, int window) {
  require(matrices.size() == 4 && gains.size() == 4 && biases.size() == 4 && matrices[0] && matrices[3],
          "a layer has 4 projections, of which only the key's and the value's may be missing");
  auto layer = std::make_shared<Layer>();
  Layer& l = *layer;
  l.query = *matrices[0], l.key = matrices[1].value_or(nullptr), l.value = matrices[2].value_or(nullptr);
  l.output = *matrices[3], l.mlp = mlp, l.attention_gain = attention_gain;
  l.query_gain = gains[0], l.key_gain = gains[1], l.value_gain = gains[2], l.output_gain = gains[3];
  l.query_bias = biases[0], l.key_bias = biases[1], l.value_bias = biases[2], l.output_bias = biases[3];
  l.rope = std::make_from_tuple<Rope>(rope);
  l.heads = heads, l.kv_heads = kv_heads, l.eps = eps, l.window = window;
  l.query_scale = query_scale.value_or(1 / std::sqrt(float(l.head_dim())));
  for (size_t i = 0; i < biases.size(); i++) {
    require(biases[i].empty() || (matrices[i] && biases[i].size() == size_t((*matrices[i])->outputs)),
            "a bias has one value for each output");
  }
  require(l.output_gain.empty() || l.output_bias.empty(), "the output projection takes a norm or a bias, not both");
  require(l.head_dim() % kPanel == 0, "the head size must be a multiple of 16");
  require(heads % kv_heads == 0, "the KV heads must divide the query heads");
  return layer;
}

// Gemma's has GELU in place of SiLU, and a norm of its output.
inline std::shared_ptr<Mlp> make_dense_mlp(Weights gate, Weights up, Weights down, const std::vector<float>& gain,
                                           float eps, bool uses_gelu, const std::vector<float>& output_gain) {
  const Activation activation = uses_gelu ? Activation::kGelu : Activation::kSilu;
  return std::make_shared<DenseMlp>(GatedMatrices{gate, up, down, activation}, gain, eps, output_gain);
}

inline void add_layer(nanobind::module_& module) {
  using namespace nanobind::literals;
  module.def("layer", make_layer, "matrices"_a, "gains"_a, "biases"_a, "attention_gain"_a, "mlp"_a, "rope"_a, "heads"_a,
             "kv_heads"_a, "eps"_a, "query_scale"_a.none(), "window"_a);
  module.def("dense_mlp", make_dense_mlp, "gate"_a, "up"_a, "down"_a, "gain"_a, "eps"_a, "uses_gelu"_a = false,
             "output_gain"_a = std::vector<float>());
  nanobind::class_<Layer>(module, "Layer")
      .def_prop_ro("page_size", &Layer::page_size)
      .def_rw("output_scale", &Layer::output_scale)
      .def("see_images_both_ways",
           [](Layer& layer, bool within_window) {
             layer.image_attention = within_window ? ImageAttention::kBothWaysInWindow : ImageAttention::kBothWays;
           })
      .def("take_per_layer_input", [](Layer& layer, Weights gate, Weights projection, std::vector<float> gain, int index) {
        layer.per_layer_input = PerLayerInput{gate, projection, gain, index};
      });
  nanobind::class_<PageBuffers>(module, "PageBuffers");
  module.def("page_buffers", [](Arrays pages) { return std::make_shared<PageBuffers>(std::move(pages)); });
  nanobind::class_<LayerStack>(module, "LayerStack").def("__call__", &LayerStack::call);
  module.def("layer_stack", [](Layers layers) { return std::make_shared<LayerStack>(std::move(layers)); });
}

}  // namespace mtplx
