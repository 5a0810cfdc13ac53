// Checks the operations that differ by instruction set against scalar arithmetic.
#include <cstdio>
#include <random>

#include "attention.h"
#include "gemm.h"
#include "matmul.h"

using namespace mtplx;

static std::vector<float> noise(size_t size) {
  static std::mt19937 generator(0);
  std::vector<float> values(size);
  for (float& value : values) value = float(int(generator() % 4001) - 2000) / 1024;
  return values;
}

static void expect(bool sound, const char* what) {
  if (!sound) std::printf("%s is wrong\n", what), std::exit(1);
}

// A hash of every product, which must not depend on the width of the dot products.
static uint32_t digest = 0;

static void add_to_digest(const std::vector<float>& values) {
  for (float value : values) digest = digest * 1000003 + std::bit_cast<uint32_t>(value);
}

static void check_matmul(int bits, int group_size, int rows) {
  const int outputs = 21, inputs = 3 * group_size;
  Matrix matrix(outputs, inputs, bits, group_size);
  matrix.place();
  matrix.quantize(noise(outputs * inputs).data());
  std::vector<float> x = noise(rows * inputs), all(rows * outputs), alone(outputs), weights(inputs);
  Activations activations;
  activations.set(x.data(), rows, matrix);
  matmul(matrix, activations, all.data());
  add_to_digest(all);
  // Experts multiply a run of rows that starts anywhere.
  const int first = rows / 2;
  PanelResult run;
  multiply_panel(matrix, 0, activations, first, rows - first, run);
  for (int row = first; row < rows; row++) expect(run[row - first][0][0] == all[row * outputs], "a run of rows");
  for (int row = 0; row < rows; row++) {
    activations.set(&x[row * inputs], 1, matrix);
    matmul(matrix, activations, alone.data());
    for (int output = 0; output < outputs; output++) {
      matrix.dequantize(output, weights.data());
      double exact = 0;
      for (int i = 0; i < inputs; i++) exact += double(weights[i]) * x[row * inputs + i];
      expect(std::fabs(alone[output] - exact) < 5e-3, "matmul");
      expect(alone[output] == all[row * outputs + output], "row independence");
    }
  }
}

static std::vector<double> exact_attention(const Query& query, const std::vector<float>& keys,
                                           const std::vector<float>& values, int dim) {
  std::vector<double> mixed(dim);
  double total = 0;
  for (int at = query.first; at < query.visible; at++) {
    double score = 0;
    for (int d = 0; d < dim; d++) score += query.vector[d] * keys[at * dim + d];
    const double weight = std::exp(score);
    total += weight;
    for (int d = 0; d < dim; d++) mixed[d] += weight * values[at * dim + d];
  }
  for (double& value : mixed) value /= total;
  return mixed;
}

// Tiles of every size must give each query the same bits. The cache also holds positions that they cannot see.
static void check_attention(int dim, int length) {
  const int stored = ceil_div(length, kPage) * kPage;
  std::vector<Half> pages(2 * stored * dim);
  std::vector<float> keys = noise(stored * dim), values = noise(stored * dim), q = noise(kTileQueries * dim);
  HeadCache cache(pages.data(), 0, 1, dim);
  for (int at = 0; at < stored; at++) cache.write(at, &keys[at * dim], &values[at * dim]);
  for (float& value : q) value *= 0.2f;
  std::vector<float> out(q.size()), alone(q.size());
  Query queries[kTileQueries];
  for (int i = 0; i < kTileQueries; i++) {
    const int visible = std::max(1, length - 7 * i);
    queries[i] = {&q[i * dim], &alone[i * dim], visible, i % 2 ? visible / 2 : 0};
    attend<1>(cache, &queries[i]);
    const std::vector<double> exact = exact_attention(queries[i], keys, values, dim);
    for (int d = 0; d < dim; d++) expect(std::fabs(alone[i * dim + d] - exact[d]) < 2e-3, "attention");
    queries[i].out = &out[i * dim];
  }
  for (int count = 2; count <= kTileQueries; count++) {
    std::ranges::fill(out, NAN);
    with_constant<kTileQueries>(count, [&]<int Count>() { attend<Count>(cache, queries); });
    expect(std::equal(out.begin(), out.begin() + count * dim, alone.begin()), "query independence");
  }
}

// Each sign and exponent, with mantissas at and beside the points where rounding changes.
static void check_halves() {
  for (uint32_t top = 0; top < 1 << 12; top++) {
    Ints lanes{0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0xfefff, 0xff000};
    const Floats values = Floats(lanes | int32_t(top << 20));
    const Halves halves = to_halves(values);
    for (int lane = 0; lane < kLanes; lane++) expect(halves[lane] == to_half(values[lane]), "rounding to halves");
  }
}

// It must write its floats and no others, wherever they start.
static void check_streaming(size_t start, size_t count) {
  const std::vector<float> from = noise(count);
  std::vector<float> to = noise(start + count + kLanes), wanted = to;
  std::ranges::copy(from, wanted.begin() + start);
  copy_streaming(from.data(), count, to.data() + start);
  finish_streaming();
  expect(to == wanted, "a streaming copy");
}

// Every task must run once, whichever thread's range it is in.
static void check_ranges(int groups, int size) {
  std::vector<std::atomic<int>> runs(groups * size);
  for_ranges(groups, size, [&](int group, int first, int last) {
    expect(0 <= first && first < last && last <= size, "a range");
    for (int task = first; task < last; task++) runs[group * size + task]++;
  });
  for (const auto& count : runs) expect(count == 1, "the coverage of ranges");
}

static void check_gemm(bool lines_first) {
  const int m = 19, n = 35, depth = 301;
  std::vector<float> a = noise(m * depth), b = noise(n * depth), out(m * n);
  gemm({a.data(), 1, m, depth, lines_first}, {b.data(), 1, n, depth, !lines_first}, out.data());
  add_to_digest(out);
  for (int at = 0; at < m * n; at++) {
    double exact = 0;
    for (int i = at / n, j = at % n, d = 0; d < depth; d++) {
      exact += lines_first ? a[i * depth + d] * b[d * n + j] : a[d * m + i] * b[j * depth + d];
    }
    expect(std::fabs(out[at] - exact) < 0.06, "gemm");
  }
}

int main() {
  pool().grow(2);
  for (int bits : {4, 8}) {
    for (int rows = 1; rows <= 18; rows++) check_matmul(bits, 32 << rows % 3, rows);
    check_matmul(bits, 64, kBlockRows + 3);
  }
  for (bool lines_first : {false, true}) check_gemm(lines_first);
  for (int dim : {16, 32, 48, 64, 80}) {
    for (int length : {1, 41, 64, 65, 171}) check_attention(dim, length);
  }
  check_halves();
  for (size_t start = 0; start < kLanes; start++) {
    for (size_t count : {0, 3, 8, 29}) check_streaming(start, count);
  }
  for (int groups : {0, 1, 5, 37}) {
    for (int size : {0, 1, 3, 40}) check_ranges(groups, size);
  }
  std::printf("%s %08x\n", wide::kDotProducts, digest);
}
