// Wraps a plain function over buffers as a lazy MLX operation.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string_view>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace mx = mlx::core;

namespace mtplx {

using Arrays = std::vector<mx::array>;

struct Buffers {
  std::vector<void*> pointers;
  template <class T>
  T* at(int i) const { return static_cast<T*>(pointers[i]); }
};

// Runs a function over contiguous buffers on MLX's stream. The last `in_place` outputs are the
// last inputs, updated in place, so that the graph orders successive writes to a cache.
class Kernel : public mx::Primitive {
 public:
  using Body = std::function<void(const Buffers& in, const Buffers& out)>;

  static Arrays call(const char* name, const Arrays& inputs, std::vector<mx::Shape> shapes,
                     std::vector<mx::Dtype> dtypes, Body body, size_t in_place = 0) {
    for (size_t i = inputs.size() - in_place; i < inputs.size(); i++) {
      shapes.push_back(inputs[i].shape());
      dtypes.push_back(inputs[i].dtype());
    }
    auto kernel = std::make_shared<Kernel>(name, std::move(body), in_place);
    return mx::array::make_arrays(std::move(shapes), dtypes, kernel, inputs);
  }

  Kernel(const char* name, Body body, size_t in_place)
      : Primitive(mx::default_stream(mx::Device::cpu)), name_(name), body_(std::move(body)), in_place_(in_place) {}

  // Runs on the calling thread. The inputs must already be evaluated.
  void run_now(const Arrays& inputs, Arrays& outputs) {
    const auto [in, out] = bind(inputs, outputs);
    timed(name_, body_, in, out);
  }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    auto buffers = bind(inputs, outputs);
    std::vector<std::shared_ptr<mx::array::Data>> alive;
    for (const mx::array& x : inputs) alive.push_back(x.data_shared_ptr());
    for (const mx::array& x : outputs) alive.push_back(x.data_shared_ptr());
    mx::cpu::get_command_encoder(stream()).dispatch(
        [name = name_, body = body_, buffers = std::move(buffers), alive = std::move(alive)] {
          timed(name, body, buffers.first, buffers.second);
        });
  }

  // The time that each kind of kernel has taken so far.
  static std::map<std::string, double> seconds() {
    std::lock_guard lock(clock_mutex_);
    std::map<std::string, double> named;
    for (const auto& [name, spent] : spent_) named[name] += spent;
    return named;
  }

  void eval_gpu(const Arrays&, Arrays&) override { throw std::runtime_error("mtplx's CPU kernels need the CPU"); }
  const char* name() const override { return name_; }

 private:
  // Allocates the outputs, and returns pointers to the inputs' and the outputs' data.
  std::pair<Buffers, Buffers> bind(const Arrays& inputs, Arrays& outputs) const {
    Buffers in, out;
    in.pointers.reserve(inputs.size()), out.pointers.reserve(outputs.size());
    for (const mx::array& input : inputs) in.pointers.push_back(const_cast<void*>(input.data<void>()));
    for (size_t i = 0; i < outputs.size(); i++) {
      size_t from_end = outputs.size() - i;
      if (from_end <= in_place_) outputs[i].copy_shared_buffer(inputs[inputs.size() - from_end]);
      else outputs[i].set_data(mx::allocator::malloc(outputs[i].nbytes()));
      out.pointers.push_back(outputs[i].data<void>());
    }
    return {std::move(in), std::move(out)};
  }

  static void timed(const char* name, const Body& body, const Buffers& in, const Buffers& out) {
    const auto started = std::chrono::steady_clock::now();
    body(in, out);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
    std::lock_guard lock(clock_mutex_);
    spent_[name] += taken.count();
  }

  // Never destroyed, since MLX's thread may still be at work when the process ends.
  static inline auto& clock_mutex_ = *new std::mutex;
  static inline auto& spent_ = *new std::map<const char*, double>;
  const char* name_;
  Body body_;
  size_t in_place_;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Whether x is row contiguous, or is sure to be once it has been evaluated.
inline bool is_dense(const mx::array& x) {
  if (x.is_available()) return x.flags().row_contiguous;
  if (!x.has_primitive()) return false;
  const std::string_view name = x.primitive().name();
  if (name != "Slice") return name == "Concatenate" || dynamic_cast<Kernel*>(&x.primitive());
  const mx::array& whole = x.inputs()[0];
  const auto steps = std::get<2>(static_cast<mx::Slice&>(x.primitive()).state());
  return x.ndim() == 2 && x.size() && x.shape(1) == whole.shape(1) && steps == mx::Shape{1, 1} && is_dense(whole);
}

inline mx::array dense(const mx::array& x, mx::Dtype dtype = mx::float32) {
  return x.dtype() == dtype && is_dense(x) ? x : mx::contiguous(mx::astype(x, dtype));
}

inline mx::array evaluated(const mx::array& x, mx::Dtype dtype = mx::float32) {
  mx::array result = dense(x, dtype);
  result.eval();
  return result;
}

}  // namespace mtplx
