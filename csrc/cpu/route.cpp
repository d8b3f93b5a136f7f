// A SIMD lane owns a row, so the loops over experts and ranks have no branches and no horizontal steps.
#include <limits>

#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace calkit::CALKIT_ISA {
namespace {

// The routing of up to kLanes rows. Arrays hold one vector for each expert, or for each rank.
class Tile {
 public:
  explicit Tile(const RoutingOperands& op)
      : count(op.count), k(op.k), smooth_load(op.noise && op.k < op.count), op_(op), memory_(12 * count * kLanes) {}

  void route(int64_t row, int lanes) {
    for (int lane = 0; lane < lanes; ++lane)
      for (int64_t column = 0; column < (op_.noise ? 2 : 1) * count; ++column)
        score[column][lane] = op_.scores.row(row + lane)[column];
    for (int64_t expert = 0; expert < count; ++expert) {
      noisy[expert] = score[expert];
      if (!op_.noise) continue;
      noise[expert] = load(op_.noise + expert * op_.scores.rows + row, lanes);
      deviation[expert] = softplus(spread[expert]) + kNoiseFloor;
      noisy[expert] += noise[expert] * deviation[expert];
    }
    rank(k + smooth_load);
    Vec sum{};
    for (int64_t slot = 0; slot < k; ++slot) sum += gate[slot] = exp_of_negative(top[slot] - top[0]);
    for (int64_t slot = 0; slot < k; ++slot) gate[slot] /= sum;
  }

  Ints is_chosen(int64_t expert) const { return noisy[expert] > top[k]; }

  // By how many deviations an expert's score clears the rival that it must beat to be chosen.
  Vec clearance(int64_t expert) const {
    return (score[expert] - (is_chosen(expert) ? top[k] : top[k - 1])) / deviation[expert];
  }

  const int64_t count, k;
  const bool smooth_load;

 private:
  Vec* array(int index) const { return reinterpret_cast<Vec*>(memory_.data()) + index * count; }

  void rank(int64_t ranks) {
    constexpr float kTaken = -std::numeric_limits<float>::infinity();
    Vec* remaining = array(5);
    std::copy_n(noisy, count, remaining);
    for (int64_t slot = 0; slot < ranks; ++slot) {
      Vec best = remaining[0], winner{};
      for (int64_t expert = 1; expert < count; ++expert) {
        winner = remaining[expert] > best ? splat(expert) : winner;
        best = remaining[expert] > best ? remaining[expert] : best;
      }
      for (int64_t expert = 0; expert < count; ++expert)
        remaining[expert] = winner == float(expert) ? splat(kTaken) : remaining[expert];
      top[slot] = best;
      chosen[slot] = winner;
    }
  }

  const RoutingOperands op_;
  const Scratch memory_;

 public:
  Vec *const score = array(0), *const spread = array(1), *const noise = array(2), *const deviation = array(3);
  Vec *const noisy = array(4), *const top = array(6), *const chosen = array(7), *const gate = array(8);
  Vec* const spare = array(9);  // three arrays for the caller
};

// Calls body(tile, row, lanes) on each routed tile of a part's rows, and finish(tile, part) after them.
template <class Body, class Finish>
void for_tiles(const RoutingOperands& op, int64_t parts, const Launch& launch, Body body, Finish finish) {
  for_ranges(op.scores.rows, parts, launch, [&](int64_t part, int64_t begin, int64_t end) {
    Tile tile(op);
    for_vectors(end - begin, [&](int64_t offset, int lanes) {
      tile.route(begin + offset, lanes);
      body(tile, begin + offset, lanes);
    });
    finish(tile, part);
  });
}

int64_t parts_of(const RoutingOperands& op) { return parts_for(op.scores.rows * op.count * 4); }

// Writes to tile.spare the gradients of the scores, then of the spreads.
void backward_tile(const RouteBackward& op, Tile& tile, int64_t row, int lanes) {
  Vec *grad_score = tile.spare, *grad_spread = grad_score + op.count, *grad_top = grad_spread + op.count;
  Vec mean{};
  for (int64_t slot = 0; slot < op.k; ++slot) {
    Vec grad{};
    for (int lane = 0; lane < lanes; ++lane) grad[lane] = op.grad_gates[(row + lane) * op.k + slot];
    for (int64_t expert = 0; expert < op.count; ++expert)
      grad += tile.chosen[slot] == float(expert) ? splat(op.grad_usage[expert]) : Vec{};
    mean += tile.gate[slot] * (grad_top[slot] = grad);
  }
  for (int64_t slot = 0; slot < op.k; ++slot) grad_top[slot] = tile.gate[slot] * (grad_top[slot] - mean);
  std::fill_n(grad_score, 2 * op.count, Vec{});
  if (tile.smooth_load) {
    grad_top[op.k] = Vec{};
    for (int64_t expert = 0; expert < op.count; ++expert) {
      const Vec clearance = tile.clearance(expert);
      const Vec grad = op.grad_usage[op.count + expert] * normal_density(clearance) / tile.deviation[expert];
      grad_score[expert] = grad;
      grad_spread[expert] = -grad * clearance;
      grad_top[op.k] -= tile.is_chosen(expert) ? grad : Vec{};
      grad_top[op.k - 1] -= tile.is_chosen(expert) ? Vec{} : grad;
    }
  }
  for (int64_t expert = 0; expert < op.count; ++expert) {
    Vec grad_noisy{};
    for (int64_t slot = 0; slot < op.k + tile.smooth_load; ++slot)
      grad_noisy += tile.chosen[slot] == float(expert) ? grad_top[slot] : Vec{};
    grad_score[expert] += grad_noisy;
    grad_spread[expert] = (grad_spread[expert] + grad_noisy * tile.noise[expert]) * sigmoid(tile.spread[expert]);
  }
}

}  // namespace

template <>
void run(const Route& op, const Launch& launch) {
  const int64_t parts = parts_of(op);
  const Scratch partials(parts * 2 * op.count);
  const auto body = [&](Tile& tile, int64_t row, int lanes) {
    for (int lane = 0; lane < lanes; ++lane)
      for (int64_t slot = 0; slot < op.k; ++slot) {
        op.experts[(row + lane) * op.k + slot] = int64_t(tile.chosen[slot][lane]);
        op.gates[(row + lane) * op.k + slot] = tile.gate[slot][lane];
      }
    const Ints live = Ints(count_from(0)) < lanes;
    for (int64_t expert = 0; expert < op.count; ++expert) {
      Vec weight{}, choices{};
      for (int64_t slot = 0; slot < op.k; ++slot) {
        weight += tile.chosen[slot] == float(expert) ? tile.gate[slot] : Vec{};
        choices += tile.chosen[slot] == float(expert) ? splat(1.f) : Vec{};
      }
      const Vec chance = tile.smooth_load ? normal_cdf(tile.clearance(expert)) : choices;
      tile.spare[expert] += live ? weight : Vec{};
      tile.spare[op.count + expert] += live ? chance : Vec{};
    }
  };
  for_tiles(op, parts, launch, body, [&](Tile& tile, int64_t part) {
    for (int64_t at = 0; at < 2 * op.count; ++at) partials.data()[part * 2 * op.count + at] = total(tile.spare[at]);
  });
  add_up(partials.data(), parts, 2 * op.count, launch);
  std::copy_n(partials.data(), 2 * op.count, op.usage);
}

template <>
void run(const RouteBackward& op, const Launch& launch) {
  const auto body = [&](Tile& tile, int64_t row, int lanes) {
    backward_tile(op, tile, row, lanes);
    for (int lane = 0; lane < lanes; ++lane)
      for (int64_t column = 0; column < 2 * op.count; ++column)
        op.grad_scores.row(row + lane)[column] = tile.spare[column][lane];
  };
  for_tiles(op, parts_of(op), launch, body, [](Tile&, int64_t) {});
}

}  // namespace calkit::CALKIT_ISA
