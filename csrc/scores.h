// The arguments of the op that reduces a table of predictions to what the scores need. CPU only.
#pragma once

#include "ops.h"

namespace calkit {

// Sums over the rows.
struct ScoreTotals {
  double nll = 0, brier = 0;
};

struct ScoreRows {
  Matrix table;  // finite logits, or probabilities
  bool is_logits;
  const int64_t* labels;  // [rows]
  double* confidence;     // [rows]: the largest probability
  bool* right;            // [rows]: whether the first class that has it is the label
  ScoreTotals* totals;
};

}  // namespace calkit
