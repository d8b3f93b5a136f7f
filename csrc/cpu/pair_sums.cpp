// The heavy end's row is spread into a dense array once for all its pairs, and only the light end's is walked.
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/parallel.h"

namespace calkit::CALKIT_ISA {
namespace {

constexpr int64_t kPairsAtOnce = 1024;  // that a thread takes
constexpr int64_t kSearchCost = 24;     // of a binary search, in entries scanned
constexpr int64_t kWorthKeeping = 32;   // entries: a shorter row is scanned as fast as its sum is fetched
constexpr int64_t kAhead = 4;           // pairs between the stages of prefetching

// calloc maps pages only as they are touched, so a few pairs cost little in a large graph.
template <class Value>
auto zeros(int64_t count) {
  std::unique_ptr<Value[], decltype(&std::free)> array(static_cast<Value*>(std::calloc(count + 1, sizeof(Value))), &std::free);
  if (!array) throw std::bad_alloc();
  return array;
}

class Walker : PairSums {
 public:
  explicit Walker(const PairSums& op) : PairSums(op) {}

  void sum_pair(int64_t pair) {
    prefetch(pair);
    spread(heavy[pair]);
    const int32_t v = light[pair];
    double common = 0, shared = 0, paths = 0;
    // A product of two floats is exact in double, so taking v's term out of a sum leaves next to no trace.
    const double own = scale ? scaled_[v] : 0.f;
    for (int64_t entry = matrix.offsets[v]; entry < matrix.offsets[v + 1]; ++entry) {
      const int32_t b = matrix.indices[entry];
      const double both = double(plain_[b]) * value(entry);
      common += both;
      if (!scale || b == u_) continue;
      shared += both * scale[b] * scale[b];
      paths += std::max(two_steps(b) - own * value(entry), 0.0) * scale[b] * value(entry);
    }
    float* row = out.row(pair);
    row[0] = common;
    if (scale) row[1] = shared, row[2] = paths, row[3] = plain_[v];
  }

 private:
  struct Kept {
    double sum;
    int64_t stamp;  // 1 + the heavy end that it is for
  };

  // A light end's row, then its neighbours' offsets, then their rows: each is needed to find the next.
  void prefetch(int64_t pair) const {
    if (pair + 3 * kAhead >= out.rows) return;
    __builtin_prefetch(matrix.indices + matrix.offsets[light[pair + 3 * kAhead]]);
    if (!scale) return;
    const int32_t far = light[pair + 2 * kAhead], near = light[pair + kAhead];
    for (int64_t entry = matrix.offsets[far]; entry < matrix.offsets[far + 1]; ++entry)
      __builtin_prefetch(matrix.offsets + matrix.indices[entry]);
    for (int64_t entry = matrix.offsets[near]; entry < matrix.offsets[near + 1]; ++entry)
      __builtin_prefetch(matrix.indices + matrix.offsets[matrix.indices[entry]]);
  }

  void spread(int32_t u) {
    if (u == u_) return;
    for (int64_t entry = begin_; entry < end_; ++entry) {
      const int32_t a = matrix.indices[entry];
      plain_[a] = 0.f;
      if (scale) scaled_[a] = 0.f, marks_[a >> 6] = 0;
    }
    u_ = u, begin_ = matrix.offsets[u], end_ = matrix.offsets[u + 1];
    for (int64_t entry = begin_; entry < end_; ++entry) {
      const int32_t a = matrix.indices[entry];
      plain_[a] = value(entry);
      if (scale) scaled_[a] = value(entry) * scale[a], marks_[a >> 6] |= uint64_t(1) << (a & 63);
    }
  }

  // sum_a A[u, a] s[a] A[a, b]. Where two hubs meet it is computed once, and not for each pair.
  double two_steps(int32_t b) {
    if (length(b) < kWorthKeeping) return scanned(b);
    Kept& kept = kept_[b];
    if (kept.stamp != int64_t(u_) + 1)
      kept = {length(b) > kSearchCost * length(u_) ? searched(b) : scanned(b), int64_t(u_) + 1};
    return kept.sum;
  }

  double scanned(int32_t b) const {
    double sum = 0;
    for (int64_t entry = matrix.offsets[b], end = matrix.offsets[b + 1]; entry < end; ++entry)
      if (const int32_t a = matrix.indices[entry]; marks_[a >> 6] >> (a & 63) & 1) sum += double(scaled_[a]) * value(entry);
    return sum;
  }

  double searched(int32_t b) const {
    double sum = 0;
    for (int64_t entry = begin_; entry < end_; ++entry) sum += double(scaled_[matrix.indices[entry]]) * at(b, matrix.indices[entry]);
    return sum;
  }

  int32_t u_ = -1;
  int64_t begin_ = 0, end_ = 0, nodes_ = scale ? matrix.columns : 0;
  // Row u as it is, times the scale, and as bits, which stay in the cache.
  decltype(zeros<float>(0)) plain_ = zeros<float>(matrix.columns), scaled_ = zeros<float>(nodes_);
  decltype(zeros<uint64_t>(0)) marks_ = zeros<uint64_t>(nodes_ / 64);
  decltype(zeros<Kept>(0)) kept_ = zeros<Kept>(nodes_);
};

}  // namespace

template <>
void run(const PairSums& op, const Launch& launch) {
  const int64_t pairs = op.out.rows;
  std::atomic<int64_t> taken = 0;
  for_parts(std::min<int64_t>(launch.threads, pairs / kPairsAtOnce + 1), launch, [&](int64_t) {
    Walker walker(op);
    for (int64_t first; (first = taken.fetch_add(kPairsAtOnce)) < pairs;)
      for (int64_t pair = first; pair < std::min(first + kPairsAtOnce, pairs); ++pair) walker.sum_pair(pair);
  });
}

}  // namespace calkit::CALKIT_ISA
