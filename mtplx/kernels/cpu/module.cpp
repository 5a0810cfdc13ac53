// The kernels as lazy MLX primitives, and their Python bindings.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "layer.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "sample.h"

namespace mx = mlx::core;
namespace nb = nanobind;

namespace mtplx {
namespace {

using Arrays = std::vector<mx::array>;
using Weights = std::shared_ptr<Matrix>;

struct Buffers {
  std::vector<void*> pointers;
  template <class T>
  T* at(int i) const { return static_cast<T*>(pointers[i]); }
};

// Runs a function over contiguous buffers on MLX's stream. The last `in_place` outputs are the
// last inputs, updated where they lie, so that the graph orders successive writes to a cache.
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

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    Buffers in, out;
    std::vector<std::shared_ptr<mx::array::Data>> alive;
    for (size_t i = 0; i < outputs.size(); i++) {
      size_t from_end = outputs.size() - i;
      if (from_end <= in_place_) outputs[i].copy_shared_buffer(inputs[inputs.size() - from_end]);
      else outputs[i].set_data(mx::allocator::malloc(outputs[i].nbytes()));
      out.pointers.push_back(outputs[i].data<void>());
      alive.push_back(outputs[i].data_shared_ptr());
    }
    for (const mx::array& input : inputs) {
      in.pointers.push_back(const_cast<void*>(input.data<void>()));
      alive.push_back(input.data_shared_ptr());
    }
    mx::cpu::get_command_encoder(stream()).dispatch(
        [body = body_, in = std::move(in), out = std::move(out), alive = std::move(alive)] { body(in, out); });
  }

  void eval_gpu(const Arrays&, Arrays&) override { throw std::runtime_error("mtplx's CPU kernels need the CPU"); }
  const char* name() const override { return name_; }

 private:
  const char* name_;
  Body body_;
  size_t in_place_;
};

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

mx::array dense(const mx::array& x, mx::Dtype dtype = mx::float32) {
  bool ours = x.has_primitive() && dynamic_cast<Kernel*>(&x.primitive());
  return ours && x.dtype() == dtype ? x : mx::contiguous(mx::astype(x, dtype));
}

mx::array evaluated(const mx::array& x, mx::Dtype dtype = mx::float32) {
  mx::array result = dense(x, dtype);
  result.eval();
  return result;
}

Weights blank(int outputs, int inputs, int bits, int group_size) {
  require(bits == 4 || bits == 8, "bits must be 4 or 8");
  require(group_size == 32 || group_size == 64 || group_size == 128, "the group size must be 32, 64 or 128");
  require(outputs > 0 && inputs > 0 && inputs % group_size == 0, "the input width must be whole groups");
  return std::make_shared<Matrix>(outputs, inputs, bits, group_size);
}

Weights repack(const mx::array& codes, const mx::array& scales, const mx::array& biases, int bits, int group_size) {
  Weights m = blank(scales.shape(0), scales.shape(1) * group_size, bits, group_size);
  require(codes.size() * 32 == scales.size() * group_size * bits && biases.shape() == scales.shape(),
          "codes, scales and biases disagree in shape");
  m->repack(evaluated(codes, mx::uint32).data<uint8_t>(), evaluated(scales).data<float>(),
            evaluated(biases).data<float>());
  return m;
}

Weights quantize(const mx::array& weights, int bits, int group_size) {
  Weights m = blank(weights.shape(0), weights.shape(1), bits, group_size);
  m->quantize(evaluated(weights).data<float>());
  return m;
}

Weights gather(const Matrix& source, const std::vector<int>& rows) {
  for (int row : rows) require(row >= 0 && row < source.outputs, "a row is out of range");
  Weights m = blank(rows.size(), source.inputs, source.bits, source.group_size);
  m->gather(source, rows.data());
  return m;
}

mx::array multiply(Weights m, const mx::array& x) {
  require(x.shape(-1) == m->inputs, "the input's width is not the matrix's");
  mx::Shape shape = x.shape();
  shape.back() = m->outputs;
  auto body = [m, rows = int(x.size() / m->inputs)](const Buffers& in, const Buffers& out) {
    static thread_local Activations activations;
    activations.set(in.at<float>(0), rows, m->inputs);
    matmul(*m, activations, out.at<float>(0));
  };
  return Kernel::call("Matmul", {dense(x)}, {shape}, {mx::float32}, body)[0];
}

mx::array lookup(Weights m, const mx::array& tokens) {
  mx::Shape shape = tokens.shape();
  shape.push_back(m->inputs);
  auto body = [m, rows = int(tokens.size())](const Buffers& in, const Buffers& out) {
    for_rows(rows, [&](size_t row) {
      m->dequantize(std::clamp(in.at<int32_t>(0)[row], 0, m->outputs - 1), out.at<float>(0) + row * m->inputs);
    });
  };
  return Kernel::call("Lookup", {dense(tokens, mx::int32)}, {shape}, {mx::float32}, body)[0];
}

mx::array normalise(const mx::array& x, const mx::array& gain, float eps) {
  const size_t width = gain.size();
  require(size_t(x.shape(-1)) == width && width % kLanes == 0, "the input's width is not the gain's");
  auto body = [width, eps, rows = int(x.size() / width)](const Buffers& in, const Buffers& out) {
    for_rows(rows, [&](size_t row) {
      rms_norm(in.at<float>(0) + row * width, {in.at<float>(1), width}, eps, out.at<float>(0) + row * width);
    });
  };
  return Kernel::call("Norm", {dense(x), dense(gain)}, {x.shape()}, {mx::float32}, body)[0];
}

std::shared_ptr<Layer> make_layer(const std::vector<Weights>& m, const std::vector<std::vector<float>>& gains,
                                  const std::vector<float>& frequencies, int heads, int kv_heads, float eps) {
  require(m.size() == 7 && gains.size() == 4, "a layer has seven matrices and four gains");
  auto layer = std::make_shared<Layer>(Layer{m[0], m[1], m[2], m[3], m[4], m[5], m[6], gains[0], gains[1], gains[2],
                                             gains[3], frequencies, heads, kv_heads, eps});
  require(layer->head_dim() % kPanel == 0, "the head size must be a multiple of 16");
  return layer;
}

// Returns the layer's output (empty when only filling caches), then the caches.
Arrays run_layer(std::shared_ptr<Layer> layer, const mx::array& x, const Arrays& caches,
                 const std::vector<int>& offsets, const std::vector<int>& rows, bool fill_only) {
  require(offsets.size() == caches.size() && rows.size() == caches.size(), "each cache needs an offset and rows");
  Arrays inputs{dense(x)};
  std::vector<Segment> segments;
  size_t total = 0;
  for (size_t i = 0; i < caches.size(); i++) {
    size_t needed = size_t(ceil_div(offsets[i] + rows[i], kPage)) * kPage * 2 * layer->key->outputs;
    require(caches[i].dtype() == mx::float16 && offsets[i] >= 0 && caches[i].size() >= needed, "a cache is too small");
    inputs.push_back(caches[i]);
    segments.push_back({nullptr, offsets[i], rows[i]});
    total += rows[i];
  }
  require(x.size() == total * layer->width(), "the segments do not cover the input");
  auto body = [layer, segments, fill_only](const Buffers& in, const Buffers& out) mutable {
    for (size_t i = 0; i < segments.size(); i++) segments[i].cache = in.at<Half>(1 + i);
    layer->run(in.at<float>(0), segments, fill_only ? nullptr : out.at<float>(0));
  };
  return Kernel::call("Layer", inputs, {fill_only ? mx::Shape{0} : x.shape()}, {mx::float32}, body, caches.size());
}

int columns(const mx::array& logits, const std::vector<Draw>& draws) {
  require(logits.ndim() == 2 && size_t(logits.shape(0)) == draws.size() && logits.shape(1) > 0,
          "each row of logits needs a draw");
  return logits.shape(1);
}

Arrays run_sample(const mx::array& logits, const std::vector<Draw>& draws, const std::optional<mx::array>& ids) {
  const size_t size = columns(logits, draws);
  Arrays inputs{dense(logits)};
  if (ids) require(ids->size() == size, "each logit needs an id"), inputs.push_back(dense(*ids, mx::int32));
  auto body = [draws, size, mapped = ids.has_value()](const Buffers& in, const Buffers& out) {
    pool().run(draws.size(), [&](int first, int last) {
      for (int row = first; row < last; row++) {
        sample(in.at<float>(0) + row * size, size, mapped ? in.at<int32_t>(1) : nullptr, draws[row],
               out.at<int32_t>(0)[row], out.at<float>(1)[row]);
      }
    });
  };
  return Kernel::call("Sample", inputs, {{logits.shape(0)}, {logits.shape(0)}}, {mx::int32, mx::float32}, body);
}

mx::array run_distribution(const mx::array& logits, const std::vector<Draw>& draws) {
  auto body = [draws, size = size_t(columns(logits, draws))](const Buffers& in, const Buffers& out) {
    pool().run(draws.size(), [&](int first, int last) {
      for (int row = first; row < last; row++) {
        distribution(in.at<float>(0) + row * size, size, draws[row], out.at<float>(0) + row * size);
      }
    });
  };
  return Kernel::call("Distribution", {dense(logits)}, {logits.shape()}, {mx::float32}, body)[0];
}

}  // namespace

NB_MODULE(mtplx_cpu, module) {
  using namespace nb::literals;
  nb::set_leak_warnings(false);
  module.attr("instruction_set") = kInstructionSet;
  module.attr("page") = kPage;
  module.def("use_threads", [](int threads) { pool().grow(threads); });
  module.def("repack", repack);
  module.def("quantize", quantize);
  module.def("norm", normalise);
  module.def("layer", make_layer);
  module.def("sample", run_sample, "logits"_a, "draws"_a, "ids"_a = nb::none());
  module.def("distribution", run_distribution);
  nb::class_<Matrix>(module, "Matrix")
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs)
      .def("multiply", multiply)
      .def("lookup", lookup)
      .def("gather", gather);
  nb::class_<Layer>(module, "Layer").def("run", run_layer);
}

}  // namespace mtplx
