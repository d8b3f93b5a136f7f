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
constexpr int64_t kLine = 16;           // indices in a cache line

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
    if (heavy[pair] != u_) take_up(pair);
    prefetch(pair);
    const int32_t v = light[pair];
    double common = 0, shared = 0, paths = 0;
    // A product of two floats is exact in double, so taking v's term out of a sum leaves next to no trace.
    const bool joined = scale && is_marked(v);
    const double own = joined ? scaled_[v] : 0.f;
    for (int64_t entry = matrix.offsets[v]; entry < matrix.offsets[v + 1]; ++entry) {
      const int32_t b = matrix.indices[entry];
      if (is_marked(b)) {
        const double both = double(plain_[b]) * value(entry);
        common += both;
        if (scale) shared += both * scale[b] * scale[b];
      }
      if (scale && b != u_) paths += std::max(two_steps(b) - own * value(entry), 0.0) * scale[b] * value(entry);
    }
    float* row = out.row(pair);
    row[0] = common;
    if (scale) row[1] = shared, row[2] = paths, row[3] = joined ? plain_[v] : 0.f;
  }

 private:
  struct Kept {
    double sum;
    int64_t turn;  // of the heavy end that it is for
  };

  bool is_marked(int32_t column) const { return marks_[column >> 6] >> (column & 63) & 1; }

  void prefetch_row(int32_t row) const {
    const int32_t* first = matrix.indices + matrix.offsets[row];
    __builtin_prefetch(first);
    __builtin_prefetch(first + std::min<int64_t>(length(row), kLine));
  }

  // A light end's offset, then its row, then what its neighbours need: each is needed to find the next.
  void prefetch(int64_t pair) const {
    if (pair + 4 * kAhead >= out.rows) return;
    __builtin_prefetch(matrix.offsets + light[pair + 4 * kAhead]);
    prefetch_row(light[pair + 2 * kAhead]);
    if (!scale) return;
    const int32_t next = light[pair + 1];
    for (int64_t entry = matrix.offsets[next]; entry < matrix.offsets[next + 1]; ++entry)
      if (pushed_ && heavy[pair + 1] == u_) __builtin_prefetch(&kept_[matrix.indices[entry]]);
      else prefetch_row(matrix.indices[entry]);
  }

  void take_up(int64_t pair) {
    for (int64_t entry = begin_; entry < end_; ++entry) marks_[matrix.indices[entry] >> 6] = 0;
    u_ = heavy[pair], begin_ = matrix.offsets[u_], end_ = matrix.offsets[u_ + 1], ++turn_;
    for (int64_t entry = begin_; entry < end_; ++entry) {
      const int32_t a = matrix.indices[entry];
      marks_[a >> 6] |= uint64_t(1) << (a & 63);
      plain_[a] = value(entry);
      if (scale) scaled_[a] = value(entry) * scale[a];
    }
    if ((pushed_ = scale && pushing_pays(pair))) push();
  }

  // Whether u has so many pairs that all its two-step sums cost less than those that they ask for.
  bool pushing_pays(int64_t pair) const {
    double asked = 0, all = 0, each = 0;
    for (; pair < out.rows && heavy[pair] == u_; ++pair) asked += length(light[pair]);
    if (asked <= length(u_)) return false;
    for (int64_t entry = begin_; entry < end_; ++entry) {
      const int32_t a = matrix.indices[entry];
      prefetch_row(a);
      all += length(a), each += std::min(length(a), kSearchCost * length(u_));
    }
    return all < asked * each / length(u_);  // supposing that the light ends' neighbours are like u's
  }

  // It adds the same terms in the same order as `scanned` and `searched`, so the choice changes no bit.
  void push() {
    for (int64_t first = begin_; first < end_; ++first) {
      const int32_t a = matrix.indices[first];
      const double term = scaled_[a];
      for (int64_t entry = matrix.offsets[a], end = matrix.offsets[a + 1]; entry < end; ++entry) {
        Kept& kept = kept_[matrix.indices[entry]];
        kept = {current(kept) + term * value(entry), turn_};
      }
    }
  }

  // Its sum, or 0 if that is stale; without a branch, which would be mispredicted.
  double current(const Kept& kept) const {
    return std::bit_cast<double>(std::bit_cast<int64_t>(kept.sum) & -int64_t(kept.turn == turn_));
  }

  // sum_a A[u, a] s[a] A[a, b]. Where two hubs meet it is computed once, and not for each pair.
  double two_steps(int32_t b) {
    if (pushed_) return current(kept_[b]);
    if (length(b) < kWorthKeeping) return scanned(b);
    Kept& kept = kept_[b];
    if (kept.turn != turn_) kept = {length(b) > kSearchCost * length(u_) ? searched(b) : scanned(b), turn_};
    return kept.sum;
  }

  double scanned(int32_t b) const {
    double sum = 0;
    for (int64_t entry = matrix.offsets[b], end = matrix.offsets[b + 1]; entry < end; ++entry)
      if (const int32_t a = matrix.indices[entry]; is_marked(a)) sum += double(scaled_[a]) * value(entry);
    return sum;
  }

  double searched(int32_t b) const {
    double sum = 0;
    for (int64_t entry = begin_; entry < end_; ++entry) sum += double(scaled_[matrix.indices[entry]]) * at(b, matrix.indices[entry]);
    return sum;
  }

  int32_t u_ = -1;
  bool pushed_ = false;  // whether kept_ has all of u's two-step sums
  int64_t turn_ = 0, begin_ = 0, end_ = 0, nodes_ = scale ? matrix.columns : 0;
  // Row u as it is and times the scale, both stale but where it has an entry. Those bits stay in the cache.
  decltype(zeros<float>(0)) plain_ = zeros<float>(matrix.columns), scaled_ = zeros<float>(nodes_);
  decltype(zeros<uint64_t>(0)) marks_ = zeros<uint64_t>(matrix.columns / 64);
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
