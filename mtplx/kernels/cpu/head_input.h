// All of an MTP head that comes before its decoder layer, as one primitive. The reference
// implementation is `_project_input` in models/heads/mtp.py.
#pragma once

#include "norm.h"
#include "primitive.h"

namespace mtplx {

class HeadInput : public Shared<HeadInput> {
 public:
  // `gains` are those of the embedding's norm, the hidden state's and each auxiliary hidden state's.
  HeadInput(Weights embedding, Weights projection, std::optional<Weights> aux_projection,
            std::vector<std::vector<float>> gains, float eps, bool hidden_first)
      : embedding_(embedding), projection_(projection), aux_projection_(aux_projection.value_or(nullptr)),
        gains_(std::move(gains)), width_(embedding->inputs), eps_(eps), hidden_first_(hidden_first) {
    const size_t aux_width = aux_projection_ ? aux_projection_->inputs : 0;
    bool fits = size_t(projection->inputs) == 2 * width_ && gains_.size() * width_ == 2 * width_ + aux_width &&
                (!aux_projection_ || aux_projection_->outputs == projection->outputs);
    for (const auto& gain : gains_) fits = fits && gain.size() == width_;
    require(fits, "the head's norms and projections disagree in shape");
  }

  // Each row of `states` is a hidden state, perhaps followed by all the auxiliary ones.
  mx::array call(const mx::array& tokens, const mx::array& states) const {
    require(states.ndim() == 2 && tokens.size() == size_t(states.shape(0)), "each token needs a hidden state");
    const size_t parts = states.shape(1) / width_;
    require(parts * width_ == size_t(states.shape(1)) && (parts == 1 || parts == gains_.size() - 1),
            "the hidden states' width is not the head's");
    auto body = [head = shared_from_this(), rows = states.shape(0), parts](const Buffers& in, const Buffers& out) {
      head->run(in.at<int32_t>(0), in.at<float>(1), rows, parts, out.at<float>(0));
    };
    const mx::Shape shape{states.shape(0), projection_->outputs};
    return Kernel::call("HeadInput", {dense(tokens, mx::int32), dense(states)}, {shape}, {mx::float32}, body)[0];
  }

 private:
  struct Scratch {
    std::vector<float> halves, aux;
    Activations input;
  };

  void run(const int32_t* tokens, const float* states, int rows, size_t parts, float* out) const {
    static thread_local Scratch s;
    float *halves = reserve(s.halves, rows * 2 * width_), *aux = reserve(s.aux, rows * (parts - 1) * width_);
    for_rows(rows, [&](size_t row) {
      const float* own = states + row * parts * width_;
      float *embedded = halves + 2 * row * width_, *hidden = embedded + width_;
      if (hidden_first_) std::swap(embedded, hidden);
      embedding_->dequantize(std::clamp(tokens[row], 0, embedding_->outputs - 1), embedded);
      rms_norm(embedded, gains_[0], eps_, embedded);
      rms_norm(own, gains_[1], eps_, hidden);
      for (size_t part = 1; part < parts; part++) {
        rms_norm(own + part * width_, gains_[1 + part], eps_, aux + (row * (parts - 1) + part - 1) * width_);
      }
    });
    s.input.set(halves, rows, *projection_);
    matmul(*projection_, s.input, out);
    if (parts == 1) return;
    s.input.set(aux, rows, *aux_projection_);
    matmul(*aux_projection_, s.input, out, out);
  }

  Weights embedding_, projection_, aux_projection_;
  std::vector<std::vector<float>> gains_;
  size_t width_;
  float eps_;
  bool hidden_first_;
};

}  // namespace mtplx
