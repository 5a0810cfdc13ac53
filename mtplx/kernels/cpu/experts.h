// A mixture of experts. Rows are sorted by expert, so that a pass reads each chosen expert once.
//
// The experts of one projection are a single matrix: the first expert's outputs, then the next one's.
#pragma once

#include "mlp.h"
#include "rows.h"

namespace mtplx {

// A pass's choices in order of expert. A choice is one row's use of one expert, and its slot is
// its place in that order.
class Routing {
 public:
  struct Block {
    int expert, slot, count;  // consecutive slots of one expert, at most kBlockRows of them
  };

  std::vector<int> slots;  // one for each choice
  std::vector<Block> blocks;

  void set(std::span<const int32_t> chosen, int experts) {
    auto expert_of = [&](size_t choice) { return std::clamp(chosen[choice], 0, experts - 1); };
    counts_.assign(experts, 0), next_slots_.resize(experts), slots.resize(chosen.size()), blocks.clear();
    for (size_t choice = 0; choice < chosen.size(); choice++) counts_[expert_of(choice)]++;
    for (int expert = 0, slot = 0; expert < experts; slot += counts_[expert++]) {
      next_slots_[expert] = slot;
      for (int done = 0; done < counts_[expert]; done += kBlockRows) {
        blocks.push_back({expert, slot + done, std::min(kBlockRows, counts_[expert] - done)});
      }
    }
    for (size_t choice = 0; choice < chosen.size(); choice++) slots[choice] = next_slots_[expert_of(choice)]++;
  }

  // Rounds each choice's input into its slot. Each row of x makes `per_row` choices.
  void gather(const float* x, int per_row, const Matrix& reader, Activations& out) const {
    out.resize(slots.size(), reader.inputs);
    for_rows(slots.size() / per_row, [&](size_t row) {
      for (int i = 0; i < per_row; i++) out.set_row(slots[row * per_row + i], x + row * reader.inputs, reader.gains());
    });
  }

  // Runs body(block, first panel, last panel) over the `panels` of each block's expert, in parallel.
  template <class Body>
  void for_panel_ranges(int panels, const Body& body) const {
    for_ranges(blocks.size(), panels, [&](int index, int first, int last) { body(blocks[index], first, last); });
  }

  // The same for body(block, panel).
  template <class Body>
  void for_panels(int panels, const Body& body) const {
    for_panel_ranges(panels, [&](const Block& block, int first, int last) {
      for (int panel = first; panel < last; panel++) body(block, panel);
    });
  }

  // Multiplies each slot's input by its expert. `out` is [slots, outputs], where `outputs` is one expert's.
  void multiply(const Matrix& m, int outputs, const Activations& x, float* out) const {
    const int panels = outputs / kPanel;
    for_panels(panels, [&](const Block& block, int panel) {
      PanelResult result;
      multiply_panel(m, block.expert * panels + panel, x, block.slot, block.count, result);
      for (int r = 0; r < block.count; r++) {
        std::memcpy(out + size_t(block.slot + r) * outputs + panel * kPanel, result[r], sizeof result[r]);
      }
    });
  }

 private:
  std::vector<int> counts_, next_slots_;
};

// One projection of all experts, for models whose router and activation run outside our kernels.
struct ExpertMatrices {
  Weights matrix;
  int experts;

  int outputs() const { return matrix->outputs / experts; }

  // x is [choices, inputs] and out is [choices, outputs].
  void multiply(const float* x, std::span<const int32_t> chosen, float* out) const {
    static thread_local Scratch reused;
    Scratch& s = reused;
    const size_t width = outputs();
    s.routing.set(chosen, experts);
    s.routing.gather(x, 1, *matrix, s.input);
    float* sorted = reserve(s.sorted, chosen.size() * width);
    s.routing.multiply(*matrix, width, s.input, sorted);
    for_rows(chosen.size(), [&](size_t i) { std::copy_n(sorted + s.routing.slots[i] * width, width, out + i * width); });
  }

  // The gradient of `multiply` with respect to x. grad is [choices, outputs] and out is [choices, inputs].
  void gradient(const float* grad, std::span<const int32_t> chosen, float* out) const {
    Routing routing;
    routing.set(chosen, experts);
    std::vector<size_t> choices(chosen.size());  // by slot
    for (size_t choice = 0; choice < chosen.size(); choice++) choices[routing.slots[choice]] = choice;
    const int inputs = matrix->inputs;
    std::fill_n(out, chosen.size() * inputs, 0.f);
    routing.for_panels(1, [&](const Routing::Block& block, int) {
      std::vector<float> weights(inputs);
      for (int output = 0; output < outputs(); output++) {
        matrix->dequantize(block.expert * outputs() + output, weights.data());
        for (size_t choice : std::span(choices).subspan(block.slot, block.count)) {
          add_scaled(weights.data(), grad[choice * outputs() + output], inputs, out + choice * inputs);
        }
      }
    });
  }

 private:
  struct Scratch {
    Routing routing;
    Activations input;
    std::vector<float> sorted;
  };
};

// Qwen's mixture: the top experts by a softmax, and a shared expert behind a sigmoid gate.
struct MixtureMlp : Mlp {
  Weights router, shared_gate;
  GatedMatrices routed, shared;
  int top_k;
  bool normalises;  // whether the chosen experts' weights are scaled to add up to one
  std::vector<float> gain;
  float eps;

  int width() const override { return gain.size(); }

  void add_to(float* x, int rows) const override {
    static thread_local Scratch reused;
    Scratch& s = reused;  // the pool's threads must see this thread's
    s.normed.set(x, rows, gain, eps, {router.get(), shared_gate.get(), shared.gate.get(), shared.up.get()});
    score(rows, s);
    route(rows, s);
    run_routed(s);
    run_shared(rows, s);
    for_rows(rows, [&](size_t row) {
      float* sum = x + row * width();
      for (size_t choice = row * top_k; choice < (row + 1) * top_k; choice++) {
        add_scaled(&s.routed[size_t(s.routing.slots[choice]) * width()], s.weights[choice], width(), sum);
      }
      add_scaled(&s.shared[row * width()], 1 / (1 + std::exp(-s.shared_logits[row])), width(), sum);
    });
  }

 private:
  struct Scratch {
    NormedInput normed;
    std::vector<float> logits, shared_logits;  // [rows, experts] and [rows]
    std::vector<int32_t> chosen;               // [rows, top_k]
    std::vector<float> weights;                // [rows, top_k]
    Routing routing;
    Activations input, up_input;
    std::vector<float> hidden;
    std::vector<float> routed, shared;  // the experts' outputs: [slots, width] and [rows, width]
  };

  int experts() const { return router->outputs; }

  void score(int rows, Scratch& s) const {
    matmul(*router, s.normed.of(0), reserve(s.logits, size_t(rows) * experts()));
    matmul(*shared_gate, s.normed.of(1), reserve(s.shared_logits, rows));
  }

  void route(int rows, Scratch& s) const {
    s.chosen.resize(rows * top_k), s.weights.resize(rows * top_k);
    for_rows(rows, [&](size_t row) { choose(&s.logits[row * experts()], &s.chosen[row * top_k], &s.weights[row * top_k]); });
    s.routing.set(s.chosen, experts());
  }

  // Finds one row's experts and their weights. It overwrites the logits.
  void choose(float* logits, int32_t* chosen, float* weights) const {
    static thread_local std::vector<float> reused;
    float* probabilities = reserve(reused, experts());
    softmax(experts(), probabilities, logits);
    float total = 0;
    for (int i = 0; i < top_k; i++) {
      chosen[i] = std::max_element(logits, logits + experts()) - logits;
      logits[chosen[i]] = -INFINITY;
      total += weights[i] = probabilities[chosen[i]];
    }
    for (int i = 0; normalises && i < top_k; i++) weights[i] /= total;
  }

  void run_routed(Scratch& s) const {
    const int slots = s.chosen.size(), hidden_width = routed.down->inputs, panels = hidden_width / kPanel;
    const bool shares_input = !routed.gate->gains() && !routed.up->gains();
    s.routing.gather(s.normed.floats(), top_k, *routed.gate, s.input);
    if (!shares_input) s.routing.gather(s.normed.floats(), top_k, *routed.up, s.up_input);
    float* hidden = reserve(s.hidden, size_t(slots) * hidden_width);
    s.routing.for_panel_ranges(panels, [&](const Routing::Block& block, int first, int last) {
      const int start = block.expert * panels;
      routed.hidden_panels(start + first, start + last, s.input, shares_input ? s.input : s.up_input, block.slot,
                           block.count, hidden);
    });
    s.input.set(hidden, slots, *routed.down);
    s.routing.multiply(*routed.down, width(), s.input, reserve(s.routed, size_t(slots) * width()));
  }

  void run_shared(int rows, Scratch& s) const {
    float* hidden = reserve(s.hidden, size_t(rows) * shared.up->outputs);
    for_panel_ranges(shared.up->panels(), rows, [&](int first, int last, int row, int count) {
      shared.hidden_panels(first, last, s.normed.of(2), s.normed.of(3), row, count, hidden);
    });
    s.input.set(hidden, rows, *shared.down);
    matmul(*shared.down, s.input, reserve(s.shared, size_t(rows) * width()));
  }
};

}  // namespace mtplx
