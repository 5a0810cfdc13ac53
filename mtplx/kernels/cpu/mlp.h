// The second half of a decoder layer: an RMS norm, an MLP, and the residual connection.
#pragma once

#include "norm.h"
#include "rows.h"

namespace mtplx {

struct Mlp : Shared<Mlp> {
  virtual ~Mlp() = default;
  virtual int width() const = 0;
  // Adds the MLP of the norm of x [rows, width] to x.
  virtual void add_to(float* x, int rows) const = 0;
};

enum class Activation { kSilu, kGelu };

inline Floats activate(Activation kind, Floats x) { return kind == Activation::kGelu ? tanh_gelu(x) : x * sigmoid(x); }

// down(activation(gate(x)) * up(x)).
struct GatedMatrices {
  Weights gate, up, down;
  Activation activation = Activation::kSilu;

  // Some panels of the down projection's input, for `count` rows from `row` on. `hidden` is
  // [rows, down->inputs]. Where the matrices hold many experts, the panels count through all of them.
  //
  // It reads all of the gate's panels first. Alternating between the two matrices is up to 15% slower.
  void hidden_panels(int first, int last, const Activations& gate_input, const Activations& up_input, int row,
                     int count, float* hidden) const {
    const size_t width = down->inputs;
    auto multiply = [&](const Matrix& m, const Activations& input, const auto& write) {
      for (int panel = first; panel < last; panel++) {
        PanelResult result;
        multiply_panel(m, panel, input, row, count, result);
        float* own = hidden + row * width + panel * kPanel % down->inputs;
        for (int r = 0; r < count; r++) {
          for (int side : {0, 1}) write(own + r * width + side * kLanes, result[r][side]);
        }
      }
    };
    multiply(*gate, gate_input, [&](float* to, Floats product) { store(to, activate(activation, product)); });
    multiply(*up, up_input, [&](float* to, Floats product) { store(to, load<Floats>(to) * product); });
  }
};

struct DenseMlp : Mlp {
  GatedMatrices matrices;
  std::vector<float> gain;
  float eps;
  std::vector<float> output_gain;  // of a norm after the MLP, or empty

  DenseMlp(GatedMatrices matrices, std::vector<float> gain, float eps, std::vector<float> output_gain = {})
      : matrices(std::move(matrices)), gain(std::move(gain)), eps(eps), output_gain(std::move(output_gain)) {}

  int width() const override { return gain.size(); }

  void add_to(float* x, int rows) const override {
    static thread_local Scratch reused;
    Scratch& s = reused;  // the pool's threads must see this thread's
    s.normed.set(x, rows, gain, eps, {matrices.gate.get(), matrices.up.get()});
    float* hidden = reserve(s.hidden, size_t(rows) * matrices.up->outputs);
    for_panel_ranges(matrices.up->panels(), rows, [&](int first, int last, int row, int count) {
      matrices.hidden_panels(first, last, s.normed.of(0), s.normed.of(1), row, count, hidden);
    });
    s.down_input.set(hidden, rows, *matrices.down);
    add_projection(*matrices.down, s.down_input, output_gain, eps, x, x);
  }

 private:
  struct Scratch {
    NormedInput normed;
    std::vector<float> hidden;
    Activations down_input;
  };
};

}  // namespace mtplx
