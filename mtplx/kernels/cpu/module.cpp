// The kernels as lazy MLX primitives, and their Python bindings.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "copies.h"
#include "delta_module.h"
#include "encoder.h"
#include "evaluate.h"
#include "experts_module.h"
#include "gemm.h"
#include "head_input.h"
#include "layer_bindings.h"
#include "machine_limits.h"
#include "primitive.h"
#include "sample.h"

namespace nb = nanobind;

namespace mtplx {
namespace {

Weights make_matrix(int outputs, int inputs, int bits, int group_size) {
  require(bits == 4 || bits == 8, "bits must be 4 or 8");
  require(group_size == 32 || group_size == 64 || group_size == 128, "the group size must be 32, 64 or 128");
  require(outputs > 0 && inputs > 0 && inputs % group_size == 0, "the input width must be whole groups");
  return std::make_shared<Matrix>(outputs, inputs, bits, group_size);
}

void repack(Matrix& m, const mx::array& codes, const mx::array& scales, const mx::array& biases) {
  require(scales.shape() == mx::Shape{m.outputs, m.groups()} && biases.shape() == scales.shape() &&
              codes.size() * 32 == scales.size() * m.group_size * m.bits,
          "codes, scales and biases disagree in shape");
  m.repack(evaluated(codes, mx::uint32).data<uint8_t>(), evaluated(scales).data<float>(),
           evaluated(biases).data<float>());
}

void quantize(Matrix& m, const mx::array& weights) {
  require(weights.shape() == mx::Shape{m.outputs, m.inputs}, "the weights' shape is not the matrix's");
  m.quantize(evaluated(weights).data<float>());
}

Weights gather(const Matrix& source, const std::vector<int>& rows) {
  for (int row : rows) require(row >= 0 && row < source.outputs, "a row is out of range");
  Weights m = make_matrix(rows.size(), source.inputs, source.bits, source.group_size);
  m->place();
  m->gather(source, rows.data());
  return m;
}

mx::array multiply(Weights m, const mx::array& x) {
  require(x.shape(-1) == m->inputs, "the input's width is not the matrix's");
  mx::Shape shape = x.shape();
  shape.back() = m->outputs;
  auto body = [m, rows = int(x.size() / m->inputs)](const Buffers& in, const Buffers& out) {
    static thread_local Activations activations;
    activations.set(in.at<float>(0), rows, *m);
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

// The values of a vector that has been evaluated, or else None. MLX's `tolist` always releases the GIL.
nb::object read_vector(const mx::array& x) {
  if (x.ndim() != 1 || !x.is_available() || !x.flags().row_contiguous || !x.size()) return nb::none();
  if (x.dtype() == mx::int32) return nb::cast(std::vector(x.data<int32_t>(), x.data<int32_t>() + x.size()));
  if (x.dtype() == mx::float32) return nb::cast(std::vector(x.data<float>(), x.data<float>() + x.size()));
  return nb::none();
}

void add_head_input(nb::module_& module) {
  using namespace nb::literals;
  auto make = [](Weights embedding, Weights projection, std::optional<Weights> aux_projection, FloatLists gains,
                 float eps, bool hidden_first) {
    return std::make_shared<HeadInput>(embedding, projection, aux_projection, std::move(gains), eps, hidden_first);
  };
  module.def("head_input", make, "embedding"_a, "projection"_a, "aux_projection"_a.none(), "gains"_a, "eps"_a,
             "hidden_first"_a);
  nb::class_<HeadInput>(module, "HeadInput").def("__call__", &HeadInput::call);
}

mx::array run_copies(const mx::array& logits, const mx::array& ids, const mx::array& context, const mx::array& bonuses,
                     size_t vocabulary) {
  require(logits.size() == ids.size() && bonuses.size() >= 2 && vocabulary > 0, "each logit needs an id");
  auto body = [size = ids.size(), length = context.size(), levels = bonuses.size(), vocabulary](const Buffers& in,
                                                                                                const Buffers& out) {
    favour_copies(in.at<float>(0), {in.at<int32_t>(1), size}, {in.at<int32_t>(2), length}, {in.at<float>(3), levels},
                  vocabulary, out.at<float>(0));
  };
  const Arrays inputs{dense(logits), dense(ids, mx::int32), dense(context, mx::int32), dense(bonuses)};
  return Kernel::call("Copies", inputs, {logits.shape()}, {mx::float32}, body)[0];
}

int columns(const mx::array& logits, const std::vector<SamplingParams>& row_params) {
  require(logits.ndim() == 2 && size_t(logits.shape(0)) == row_params.size() && logits.shape(1) > 0,
          "each row of logits needs sampling parameters");
  return logits.shape(1);
}

Arrays run_sample(const mx::array& logits, const std::vector<SamplingParams>& row_params,
                  const std::optional<mx::array>& ids) {
  const size_t size = columns(logits, row_params);
  Arrays inputs{dense(logits)};
  if (ids) require(ids->size() == size, "each logit needs an id"), inputs.push_back(dense(*ids, mx::int32));
  auto body = [row_params, size, mapped = ids.has_value()](const Buffers& in, const Buffers& out) {
    pool().run(row_params.size(), [&](int first, int last) {
      for (int row = first; row < last; row++) {
        sample(in.at<float>(0) + row * size, size, mapped ? in.at<int32_t>(1) : nullptr, row_params[row],
               out.at<int32_t>(0)[row], out.at<float>(1)[row]);
      }
    });
  };
  return Kernel::call("Sample", inputs, {{logits.shape(0)}, {logits.shape(0)}}, {mx::int32, mx::float32}, body);
}

mx::array run_distribution(const mx::array& logits, const std::vector<SamplingParams>& row_params) {
  auto body = [row_params, size = size_t(columns(logits, row_params))](const Buffers& in, const Buffers& out) {
    pool().run(row_params.size(), [&](int first, int last) {
      for (int row = first; row < last; row++) {
        distribution(in.at<float>(0) + row * size, size, row_params[row], out.at<float>(0) + row * size);
      }
    });
  };
  return Kernel::call("Distribution", {dense(logits)}, {logits.shape()}, {mx::float32}, body)[0];
}

// [..., m, k] times [..., k, n], where either may be stored transposed.
mx::array run_gemm(const mx::array& a, const mx::array& b, bool a_transposed, bool b_transposed) {
  require(a.ndim() >= 2 && b.ndim() >= 2 && a.size() && b.size(), "both sides must be matrices");
  auto operand = [](const mx::array& x, bool lines_first) {
    const int batch = x.size() / x.shape(-1) / x.shape(-2);
    return Operand{nullptr, batch, x.shape(lines_first ? -2 : -1), x.shape(lines_first ? -1 : -2), lines_first};
  };
  Operand left = operand(a, !a_transposed), right = operand(b, b_transposed);
  require(left.batch == right.batch && left.depth == right.depth, "the matrices' shapes do not match");
  mx::Shape shape = a.shape();
  shape[a.ndim() - 2] = left.lines, shape.back() = right.lines;
  auto body = [left, right](const Buffers& in, const Buffers& out) mutable {
    left.data = in.at<float>(0), right.data = in.at<float>(1);
    gemm(left, right, out.at<float>(0));
  };
  return Kernel::call("Gemm", {dense(a), dense(b)}, {shape}, {mx::float32}, body)[0];
}

// Calls function(width, out, inputs...) for each row of arrays of one shape.
template <class Function, class... Rest>
mx::array by_rows(Function function, const mx::array& x, const Rest&... rest) {
  require(x.size() && ((rest.shape() == x.shape()) && ...), "the inputs differ in shape");
  auto body = [function, size = x.size(), width = size_t(x.shape(-1))](const Buffers& in, const Buffers& out) {
    for_rows(size / width, [&](size_t row) {
      [&]<size_t... I>(std::index_sequence<I...>) {
        function(width, out.at<float>(0) + row * width, in.at<float>(I) + row * width...);
      }(std::make_index_sequence<1 + sizeof...(Rest)>());
    });
  };
  return Kernel::call("Rows", {dense(x), dense(rest)...}, {x.shape()}, {mx::float32}, body)[0];
}

void add_rows_and_gradients(nb::module_& module) {
  using In = const mx::array&;
  module.def("gemm", run_gemm);
  module.def("softmax", [](In x) { return by_rows(softmax, x); });
  module.def("softmax_gradient", [](In y, In grad) { return by_rows(softmax_gradient, y, grad); });
  module.def("swiglu", [](In gate, In up) { return by_rows(swiglu, gate, up); });
  module.def("swiglu_gradient", [](In gate, In up, In grad) { return by_rows(swiglu_gradient, gate, up, grad); });
  module.def("scale", [](In x, float factor) {
    return by_rows([factor](int width, auto... rows) { scale(width, factor, rows...); }, x);
  });
  module.def("soft_cap", [](In x, float cap) {
    return by_rows([cap](int width, auto... rows) { soft_cap(width, cap, rows...); }, x);
  });
  module.def("norm_gradient", [](In x, In grad, float eps) {
    return by_rows([eps](int width, auto... rows) { norm_gradient(width, eps, rows...); }, x, grad);
  });
}

std::shared_ptr<DenseLinear> make_dense_linear(const mx::array& weights, const std::vector<float>& bias) {
  require(weights.ndim() == 2 && weights.size(), "the weights must be a matrix");
  require(bias.empty() || bias.size() == size_t(weights.shape(0)), "each output needs a bias");
  return std::make_shared<DenseLinear>(evaluated(weights).data<float>(), weights.shape(0), weights.shape(1), bias);
}

mx::array run_dense_linear(std::shared_ptr<DenseLinear> layer, const mx::array& x) {
  require(x.ndim() == 2 && x.shape(1) == layer->inputs, "the input's width is not the layer's");
  auto body = [layer, rows = x.shape(0)](const Buffers& in, const Buffers& out) {
    layer->run(in.at<float>(0), rows, out.at<float>(0));
  };
  return Kernel::call("DenseLinear", {dense(x)}, {{x.shape(0), layer->outputs}}, {mx::float32}, body)[0];
}

mx::array run_layer_norm(const mx::array& x, const mx::array& gain, const mx::array& bias, float eps) {
  const size_t width = gain.size();
  require(width && size_t(x.shape(-1)) == width && bias.size() == width, "the input's width is not the norm's");
  auto body = [width, eps, rows = int(x.size() / width)](const Buffers& in, const Buffers& out) {
    for_rows(rows, [&](size_t row) {
      layer_norm(width, eps, out.at<float>(0) + row * width, in.at<float>(0) + row * width, in.at<float>(1),
                 in.at<float>(2));
    });
  };
  return Kernel::call("LayerNorm", {dense(x), dense(gain), dense(bias)}, {x.shape()}, {mx::float32}, body)[0];
}

// x is [rows, heads, head_dim], and the angles are [rows, sections, pairs].
mx::array run_rotate(const mx::array& x, const mx::array& cos, const mx::array& sin) {
  require(x.ndim() == 3 && cos.ndim() == 3 && sin.shape() == cos.shape() && cos.shape(0) == x.shape(0) &&
              2 * cos.shape(1) * cos.shape(2) == x.shape(2),
          "each pair of each row needs an angle");
  auto body = [heads = x.shape(1), shape = cos.shape()](const Buffers& in, const Buffers& out) {
    const int sections = shape[1], pairs = shape[2];
    for_rows(shape[0], [&](size_t row) {
      for (int part = 0; part < heads * sections; part++) {
        const size_t at = (row * heads * sections + part) * 2 * pairs, angle = (row * sections + part % sections) * pairs;
        rotate_section(pairs, out.at<float>(0) + at, in.at<float>(0) + at, in.at<float>(1) + angle,
                       in.at<float>(2) + angle);
      }
    });
  };
  return Kernel::call("Rotate", {dense(x), dense(cos), dense(sin)}, {x.shape()}, {mx::float32}, body)[0];
}

mx::array run_full_attention(const mx::array& queries, const mx::array& keys, const mx::array& values, float scale) {
  require(queries.ndim() == 3 && keys.ndim() == 3 && keys.size() && values.shape() == keys.shape() &&
              keys.shape(0) == queries.shape(0) && queries.shape(1) % keys.shape(1) == 0 &&
              keys.shape(2) == queries.shape(2) && keys.shape(2) <= FullAttention::kMaxHeadDim,
          "the queries, keys and values disagree in shape");
  const FullAttention attention{queries.shape(0), queries.shape(1), keys.shape(1), keys.shape(2), scale};
  auto body = [attention](const Buffers& in, const Buffers& out) {
    attention.run(in.at<float>(0), in.at<float>(1), in.at<float>(2), out.at<float>(0));
  };
  const Arrays inputs{dense(queries), dense(keys), dense(values)};
  return Kernel::call("FullAttention", inputs, {queries.shape()}, {mx::float32}, body)[0];
}

void add_encoder(nb::module_& module) {
  module.def("dense_linear", make_dense_linear);
  module.def("layer_norm", run_layer_norm);
  module.def("gelu", [](const mx::array& x) { return by_rows(gelu, x); });
  module.def("rotate", run_rotate);
  module.def("full_attention", run_full_attention);
  nb::class_<DenseLinear>(module, "DenseLinear").def("multiply", run_dense_linear);
}

}  // namespace

NB_MODULE(mtplx_cpu, module) {
  using namespace nb::literals;
  nb::set_leak_warnings(false);
  module.attr("instruction_set") = kInstructionSet;
  module.attr("dot_products") = wide::kDotProducts;
  module.attr("page") = kPage;
  module.attr("panel") = kPanel;
  module.def("use_threads", [](int threads) { pool().grow(threads); });
  module.def("seconds", Kernel::seconds);
  module.def("evaluate", evaluate, nb::call_guard<nb::gil_scoped_release>());
  module.def("evaluate_holding_gil", evaluate);
  module.def("read_vector", read_vector);
  module.def("matrix", make_matrix);
  module.def("favour_copies", run_copies);
  module.def("norm", normalise);
  module.def("sample", run_sample, "logits"_a, "draws"_a, "ids"_a = nb::none());
  module.def("distribution", run_distribution);
  add_rows_and_gradients(module);
  add_encoder(module);
  add_experts(module);
  add_delta(module);
  add_head_input(module);
  nb::class_<Arena>(module, "Arena").def(nb::init<size_t>()).def("view", [](const Arena& arena) {
    return nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(arena.data()), arena.size, PyBUF_WRITE));
  });
  module.def("multiply_adds_per_second", multiply_adds_per_second);
  nb::class_<BandwidthProbe>(module, "BandwidthProbe")
      .def(nb::init<int>())
      .def("bytes_per_second", &BandwidthProbe::bytes_per_second);
  nb::class_<Matrix>(module, "Matrix")
      .def_prop_ro("bytes", &Matrix::bytes)
      .def("place", &Matrix::place, "arena"_a = nb::none())
      .def("repack", repack)
      .def("quantize", quantize)
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs)
      .def("multiply", multiply)
      .def("lookup", lookup)
      .def("gather", gather);
  nb::class_<Mlp>(module, "Mlp");
  add_layer(module);
}

}  // namespace mtplx
