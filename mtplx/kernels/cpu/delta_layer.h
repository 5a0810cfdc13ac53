// Qwen's whole gated delta layer: an RMS norm, the projections, the recurrence, a gated norm and an MLP.
#pragma once

#include "delta.h"
#include "mlp.h"

namespace mtplx {

// One sequence's share of a pass through some gated delta layers, whose arrays it holds together.
struct DeltaSequence {
  int rows, replayed;
  bool advances;
  const float *tails = nullptr, *states = nullptr;  // [layers, ...]
  const float* replay = nullptr;                    // [replayed or more, layers, row_width]
  float *next_tails = nullptr, *next_states = nullptr;
  float* pending = nullptr;  // [rows, layers, row_width]: the inputs of a pass that does not advance

  DeltaPass pass(const Delta& rule, size_t layer, size_t layers) const {
    const size_t tail = layer * rule.tail_size(), state = layer * rule.state_size(), width = rule.row_width;
    return {tails + tail, states + state, next_tails + tail, next_states + state,
            replayed ? replay + layer * width : nullptr, nullptr, layers * width, width, replayed, rows, advances, nullptr};
  }
};

struct DeltaLayer : Shared<DeltaLayer> {
  // A projected row holds the convolution's input, the output gate, `a` and `b`. `columns` has the
  // place in that row of each of this matrix's outputs, since checkpoints order them in two ways.
  struct Projection {
    Weights matrix;
    std::vector<int> columns;
  };

  std::vector<Projection> projections;
  Weights output;
  std::shared_ptr<Mlp> mlp;
  std::vector<float> input_gain, output_gain;
  float eps;
  std::vector<float> conv_weights, log_rate, a_bias;
  Delta rule;  // it points into the three vectors above

  int width() const { return input_gain.size(); }

  // x and out are [rows, width], and may be the same. This layer is number `index` of the sequences' `layers`.
  void run(const float* x, const std::vector<DeltaSequence>& sequences, size_t index, size_t layers, float* out) const {
    static thread_local Scratch reused;
    Scratch& s = reused;  // the pool's threads must see this thread's
    int rows = 0;
    for (const DeltaSequence& sequence : sequences) rows += sequence.rows;
    const size_t row_width = rule.row_width;
    float *projected = reserve(s.projected, rows * row_width), *mixed = reserve(s.mixed, size_t(rows) * output->inputs);
    project(x, rows, s);
    s.passes.clear();
    for (size_t first = 0; const DeltaSequence& sequence : sequences) {
      DeltaPass& pass = s.passes.emplace_back(sequence.pass(rule, index, layers));
      pass.inputs = projected + first * row_width, pass.out = mixed + first * output->inputs;
      for (int row = 0; !pass.advances && row < pass.rows; row++) {
        std::copy_n(pass.inputs + row * row_width, row_width, sequence.pending + (row * layers + index) * row_width);
      }
      first += sequence.rows;
    }
    pool().run(s.passes.size() * rule.key_heads, [&](int first, int last) {
      for (int task = first; task < last; task++) mix(s.passes[task / rule.key_heads], task % rule.key_heads);
    });
    s.input.set(mixed, rows, *output);
    matmul(*output, s.input, out, x);
    mlp->add_to(out, rows);
  }

 private:
  struct Scratch {
    NormedInput normed;
    std::vector<const Matrix*> readers;
    std::vector<float> projected;  // [rows, row_width]
    std::vector<DeltaPass> passes;
    std::vector<float> mixed;  // [rows, value_heads * value_dim]
    Activations input;         // the input of the output projection
  };

  void project(const float* x, int rows, Scratch& s) const {
    s.readers.clear();
    for (const Projection& projection : projections) s.readers.push_back(projection.matrix.get());
    s.normed.set(x, rows, input_gain, eps, s.readers);
    s.normed.project([&](int which, int panel, int row, int count, const PanelResult& result) {
      const int* columns = &projections[which].columns[panel * kPanel];
      const int outputs = std::min(kPanel, s.readers[which]->outputs - panel * kPanel);
      const bool is_consecutive =
          outputs == kPanel && columns[kPanel - 1] - columns[0] == kPanel - 1 && std::is_sorted(columns, columns + kPanel);
      for (int r = 0; r < count; r++) {
        float* to = &s.projected[size_t(row + r) * rule.row_width];
        if (is_consecutive) {
          std::memcpy(to + columns[0], result[r], sizeof result[r]);
        } else {
          for (int i = 0; i < outputs; i++) to[columns[i]] = result[r][i / kLanes][i % kLanes];
        }
      }
    });
  }

  // The recurrence of one key head, and then the gated norm of its value heads.
  void mix(const DeltaPass& pass, int key_head) const {
    rule.run(pass, key_head);
    const int dim = rule.value_dim, group = rule.values_per_key() * dim;
    for (size_t row = 0; row < size_t(pass.rows); row++) {
      for (int at = key_head * group; at < (key_head + 1) * group; at += dim) {
        float* head = pass.out + row * output->inputs + at;
        rms_norm(head, output_gain, eps, head);
        swiglu(dim, head, pass.inputs + row * rule.row_width + rule.channels() + at, head);
      }
    }
  }
};

}  // namespace mtplx
