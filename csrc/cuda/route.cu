// A thread owns a row. It works a score out again whenever it needs it, so any number of experts fits in registers.
#include <cmath>

#include "cuda/warps.h"

namespace calkit::CALKIT_ISA {
namespace {

struct Pick {
  float score;
  int expert;

  CALKIT_DEVICE bool beats(const Pick& other) const {
    return score > other.score || (score == other.score && expert < other.expert);
  }
};

class Ranking {
 public:
  CALKIT_DEVICE Ranking(const RoutingOperands& op, int64_t row)
      : smooth_load(op.noise && op.k < op.count), op_(op), row_(row), first(after({INFINITY, -1})), last(first) {
    float total = 1.f;
    for (int rank = 1; rank < op.k; ++rank) total += expf((last = after(last)).score - first.score);
    share_ = 1.f / total;
    runner_up = smooth_load ? after(last) : last;
  }

  CALKIT_DEVICE float score(int expert) const { return op_.scores.row(row_)[expert]; }
  CALKIT_DEVICE float spread(int expert) const { return op_.scores.row(row_)[op_.count + expert]; }
  CALKIT_DEVICE float noise(int expert) const { return op_.noise[expert * op_.scores.rows + row_]; }

  CALKIT_DEVICE float deviation(int expert) const {
    return fmaxf(spread(expert), 0.f) + log1pf(expf(-fabsf(spread(expert)))) + kNoiseFloor;
  }

  // NaN counts as infinite, which keeps the order total; the gates still come out as NaN.
  CALKIT_DEVICE Pick noisy(int expert) const {
    const float value = op_.noise ? fmaf(noise(expert), deviation(expert), score(expert)) : score(expert);
    return {value == value ? value : INFINITY, expert};
  }

  // The best of those that `previous` beats.
  CALKIT_DEVICE Pick after(const Pick& previous) const {
    Pick best{-INFINITY, int(op_.count) - 1};
    for (int expert = 0; expert < op_.count; ++expert)
      if (const Pick pick = noisy(expert); previous.beats(pick) && pick.beats(best)) best = pick;
    return best;
  }

  CALKIT_DEVICE float gate(const Pick& pick) const { return expf(pick.score - first.score) * share_; }
  CALKIT_DEVICE bool clears_runner_up(const Pick& pick) const { return pick.score > runner_up.score; }

  // By how many deviations an expert's score clears the rival that it must beat to be chosen.
  CALKIT_DEVICE float clearance(const Pick& pick) const {
    return (score(pick.expert) - (clears_runner_up(pick) ? runner_up.score : last.score)) / deviation(pick.expert);
  }

  // Calls body(slot, pick) for the k chosen experts, best first.
  template <class Body>
  CALKIT_DEVICE void for_chosen(Body body) const {
    Pick pick = first;
    for (int rank = 0; rank < op_.k; ++rank) body(row_ * op_.k + rank, rank ? pick = after(pick) : pick);
  }

  const bool smooth_load;

 private:
  const RoutingOperands& op_;
  const int64_t row_;
  float share_;

 public:
  Pick first, last, runner_up;
};

struct RouteRows : Route {
  float* partials;  // [2, count, warps]

  CALKIT_DEVICE void operator()(int64_t warp, int) const {
    const int64_t row = warp * kWarp + lane(), warps = ceil_div(scores.rows, kWarp);
    const bool live = row < scores.rows;
    const Ranking ranking(*this, least(row, scores.rows - 1));
    if (live)
      ranking.for_chosen([&](int64_t slot, const Pick& pick) { experts[slot] = pick.expert, gates[slot] = ranking.gate(pick); });
    for (int expert = 0; expert < count; ++expert) {
      const Pick pick = ranking.noisy(expert);
      const bool chosen = !ranking.last.beats(pick);
      const float chance = ranking.smooth_load ? 0.5f * erfcf(-0.70710678f * ranking.clearance(pick)) : chosen;
      const float weights = warp_sum(live && chosen ? ranking.gate(pick) : 0.f), chances = warp_sum(live ? chance : 0.f);
      if (lane() == 0) partials[expert * warps + warp] = weights, partials[(count + expert) * warps + warp] = chances;
    }
  }
};

struct RouteGradients : RouteBackward {
  CALKIT_DEVICE void add_to_noisy(const Ranking& ranking, float* grads, int expert, float grad) const {
    grads[expert] += grad;
    if (noise) grads[count + expert] += grad * ranking.noise(expert);
  }

  CALKIT_DEVICE void add_load(const Ranking& ranking, float* grads) const {
    float grad_last = 0.f, grad_runner_up = 0.f;
    for (int expert = 0; expert < count; ++expert) {
      const Pick pick = ranking.noisy(expert);
      const float clearance = ranking.clearance(pick), density = 0.39894228f * expf(-0.5f * clearance * clearance);
      const float grad = grad_usage[count + expert] * density / ranking.deviation(expert);
      grads[expert] += grad;
      grads[count + expert] -= grad * clearance;
      if (ranking.clears_runner_up(pick)) grad_runner_up -= grad;
      else grad_last -= grad;
    }
    add_to_noisy(ranking, grads, ranking.last.expert, grad_last);
    add_to_noisy(ranking, grads, ranking.runner_up.expert, grad_runner_up);
  }

  // The second half of a row holds the deviations' gradients until the last step.
  CALKIT_DEVICE void operator()(int64_t row) const {
    const Ranking ranking(*this, row);
    float *grads = grad_scores.row(row), mean = 0.f;
    for (int column = 0; column < 2 * count; ++column) grads[column] = 0.f;
    const auto grad_gate = [&](int64_t slot, const Pick& pick) { return grad_gates[slot] + grad_usage[pick.expert]; };
    ranking.for_chosen([&](int64_t slot, const Pick& pick) { mean += ranking.gate(pick) * grad_gate(slot, pick); });
    ranking.for_chosen([&](int64_t slot, const Pick& pick) {
      add_to_noisy(ranking, grads, pick.expert, ranking.gate(pick) * (grad_gate(slot, pick) - mean));
    });
    if (ranking.smooth_load) add_load(ranking, grads);
    for (int expert = 0; noise && expert < count; ++expert) grads[count + expert] /= 1.f + expf(-ranking.spread(expert));
  }
};

}  // namespace

template <>
void run(const Route& op, const Launch& launch) {
  const int64_t warps = ceil_div(op.scores.rows, kWarp);
  float* partials = scratch<float>(launch, 2 * op.count * warps);
  for_warps(RouteRows{op, partials}, warps, 1, launch);
  for_warps(AddUp{partials, warps, op.usage}, 2 * op.count, 1, launch);
}

template <>
void run(const RouteBackward& op, const Launch& launch) {
  for_threads(RouteGradients{op}, op.scores.rows, launch);
}

}  // namespace calkit::CALKIT_ISA
