// Evaluates a round's graph on the calling thread. Handing it to MLX's own thread costs over a
// millisecond a round, in bookkeeping and in wake-ups that compete with the pool for cores.
#pragma once

#include <string_view>
#include <unordered_set>

#include "primitive.h"

namespace mtplx {

// Besides our kernels, a round has only these of MLX's operations, to pass rows between them.
enum class Node { kOurs, kView, kJoin, kAdd, kOther };

inline Node kind_of(const mx::array& x) {
  if (dynamic_cast<Kernel*>(&x.primitive())) return Node::kOurs;
  const std::string_view name = x.primitive().name();
  if (name == "Slice" || name == "Split") return Node::kView;
  if (x.ndim() < 1 || x.ndim() > 2 || x.itemsize() != 4) return Node::kOther;
  if (name == "Concatenate" || name == "Contiguous") return Node::kJoin;
  return name == "Add" && x.dtype() == mx::float32 ? Node::kAdd : Node::kOther;
}

// Calls visit(value, its place) over an array of one or two axes, whatever its strides. The
// places are those of a block from `corner`, in rows of `width`.
template <class T, class Visit>
void lay_over(const mx::array& x, T* corner, size_t width, const Visit& visit) {
  if (!x.size()) return;
  const int64_t columns = x.shape(-1), rows = x.size() / columns, down = x.strides(0), across = x.strides(-1);
  for (int64_t row = 0; row < rows; row++) {
    const T* from = x.data<T>() + row * down;
    for (int64_t column = 0; column < columns; column++) visit(from[column * across], corner[row * width + column]);
  }
}

inline void join(const Arrays& parts, mx::array& out) {
  out.set_data(mx::allocator::malloc(out.nbytes()));
  if (!out.size()) return;
  uint32_t* corner = out.data<uint32_t>();
  for (const mx::array& part : parts) {
    lay_over(part, corner, out.shape(-1), [](uint32_t x, uint32_t& place) { place = x; });
    corner += part.shape(-1) == out.shape(-1) ? part.size() : part.shape(-1);
  }
}

inline void run_node(mx::array& x) {
  Arrays outputs = x.outputs();
  const Node kind = kind_of(x);
  if (kind == Node::kOurs) static_cast<Kernel&>(x.primitive()).run_now(x.inputs(), outputs);
  if (kind == Node::kView) x.primitive().eval_cpu(x.inputs(), outputs);  // which only shares a buffer
  if (kind == Node::kJoin) join(x.inputs(), x);
  if (kind == Node::kAdd) {
    join({x.inputs()[0]}, x);
    if (x.size()) lay_over(x.inputs()[1], x.data<float>(), x.shape(-1), [](float y, float& sum) { sum += y; });
  }
  for (const mx::array& output : outputs) output.set_status(mx::array::Status::available);
  x.detach();
}

// Appends what `x` still needs, inputs first. False if any of that is an operation for MLX.
inline bool schedule(mx::array x, std::unordered_set<uintptr_t>& seen, Arrays& order, int depth = 0) {
  constexpr int kDeepest = 1024;  // spares the stack
  if (x.status() != mx::array::Status::unscheduled) return x.wait(), true;
  // An operation goes by its first output, since the calls of a compiled function share primitives.
  if (!seen.insert(x.sibling_position() ? x.siblings()[0].id() : x.id()).second) return true;
  if (depth > kDeepest || kind_of(x) == Node::kOther) return false;
  for (const mx::array& input : x.inputs()) {
    if (!schedule(input, seen, order, depth + 1)) return false;
  }
  order.push_back(std::move(x));
  return true;
}

// False, with nothing done, if the graph is one for MLX.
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
