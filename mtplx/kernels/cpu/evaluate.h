// Evaluates a round's graph on the calling thread. Handing it to MLX's own thread costs over a
// millisecond a round, in bookkeeping and in wake-ups that compete with the pool for cores.
#pragma once

#include <string_view>
#include <unordered_set>

#include "primitive.h"

namespace mtplx {

// The operations that are evaluated here: our kernels, and the few MLX operations that connect them.
enum class Node { kKernel, kView, kJoin, kAdd, kTakeRows, kOther };

// Whether a gather is `matrix[rows]`, with which a head picks the last row of each sequence.
inline bool takes_rows(const mx::array& x) {
  const Arrays& in = x.inputs();
  if (in.size() != 2 || in[0].ndim() != 2 || !in[0].size() || in[0].itemsize() != 4) return false;
  const auto [axes, slice_sizes] = static_cast<mx::Gather&>(x.primitive()).state();
  return in[1].ndim() == 1 && in[1].dtype() == mx::int32 && axes[0] == 0 && slice_sizes == mx::Shape{1, in[0].shape(1)};
}

inline Node kind_of(const mx::array& x) {
  if (dynamic_cast<Kernel*>(&x.primitive())) return Node::kKernel;
  const std::string_view name = x.primitive().name();
  if (name == "Slice" || name == "Split" || name == "Squeeze") return Node::kView;
  if (name == "Gather") return takes_rows(x) ? Node::kTakeRows : Node::kOther;
  if (x.ndim() < 1 || x.ndim() > 2 || x.itemsize() != 4) return Node::kOther;
  if (name == "Concatenate" || name == "Contiguous") return Node::kJoin;
  return name == "Add" && x.dtype() == mx::float32 ? Node::kAdd : Node::kOther;
}

// Calls visit(value, target) for each element of an array of one or two axes, whatever its strides.
// `target` is the matching element of a block that starts at `destination`, in rows of `width`.
template <class T, class Visit>
void for_each_element(const mx::array& x, T* destination, size_t width, const Visit& visit) {
  if (!x.size()) return;
  const int64_t columns = x.shape(-1), rows = x.size() / columns;
  const int64_t row_stride = x.strides(0), column_stride = x.strides(-1);
  for (int64_t row = 0; row < rows; row++) {
    const T* from = x.data<T>() + row * row_stride;
    for (int64_t column = 0; column < columns; column++) {
      visit(from[column * column_stride], destination[row * width + column]);
    }
  }
}

inline void join(const Arrays& parts, mx::array& out) {
  out.set_data(mx::allocator::malloc(out.nbytes()));
  if (!out.size()) return;
  uint32_t* destination = out.data<uint32_t>();
  for (const mx::array& part : parts) {
    for_each_element(part, destination, out.shape(-1), [](uint32_t x, uint32_t& place) { place = x; });
    destination += part.shape(-1) == out.shape(-1) ? part.size() : part.shape(-1);
  }
}

inline void take_rows(const mx::array& matrix, const mx::array& rows, mx::array& out) {
  out.set_data(mx::allocator::malloc(out.nbytes()));
  const int64_t height = matrix.shape(0), width = matrix.shape(1);
  for (int64_t i = 0; i < int64_t(rows.size()); i++) {
    const int64_t index = rows.data<int32_t>()[i * rows.strides(0)];
    const int64_t row = std::clamp<int64_t>(index < 0 ? index + height : index, 0, height - 1);
    const uint32_t* from = matrix.data<uint32_t>() + row * matrix.strides(0);
    uint32_t* to = out.data<uint32_t>() + i * width;
    for (int64_t column = 0, stride = matrix.strides(1); column < width; column++) to[column] = from[column * stride];
  }
}

inline void run_node(mx::array& x) {
  Arrays outputs = x.outputs();
  const Node kind = kind_of(x);
  if (kind == Node::kKernel) static_cast<Kernel&>(x.primitive()).run_now(x.inputs(), outputs);
  if (kind == Node::kView) x.primitive().eval_cpu(x.inputs(), outputs);  // only shares a buffer
  if (kind == Node::kJoin) join(x.inputs(), x);
  if (kind == Node::kTakeRows) take_rows(x.inputs()[0], x.inputs()[1], x);
  if (kind == Node::kAdd) {
    join({x.inputs()[0]}, x);
    if (x.size()) for_each_element(x.inputs()[1], x.data<float>(), x.shape(-1), [](float y, float& sum) { sum += y; });
  }
  for (const mx::array& output : outputs) output.set_status(mx::array::Status::available);
  x.detach();
}

// Appends the unevaluated operations that `x` depends on to `order`, inputs first. Returns false if
// any of them must be evaluated by MLX.
inline bool schedule(mx::array x, std::unordered_set<uintptr_t>& seen, Arrays& order, int depth = 0) {
  constexpr int kMaxDepth = 1024;  // bounds the recursion
  if (x.status() != mx::array::Status::unscheduled) return x.wait(), true;
  // An operation is identified by its first output, since calls of a compiled function share primitives.
  if (!seen.insert(x.sibling_position() ? x.siblings()[0].id() : x.id()).second) return true;
  if (depth > kMaxDepth || kind_of(x) == Node::kOther) return false;
  for (const mx::array& input : x.inputs()) {
    if (!schedule(input, seen, order, depth + 1)) return false;
  }
  order.push_back(std::move(x));
  return true;
}

// Evaluates `wanted`. Returns false, having done nothing, if the graph must be evaluated by MLX.
inline bool evaluate(const Arrays& wanted) {
  std::unordered_set<uintptr_t> seen;
  Arrays order;
  if (!std::ranges::all_of(wanted, [&](const mx::array& x) { return schedule(x, seen, order); })) return false;
  for (mx::array& node : order) {
    mx::array x = std::move(node);  // so that it is freed with its last reader
    run_node(x);
  }
  return true;
}

}  // namespace mtplx
