#pragma once

#include "ir/ir.h"
#include "ir/tables.h"

namespace gradplan::passes {

/// A comparison of some values with one that was picked from among them, such as `x == max(x)`.
///
/// A sum that is computed again, in other chunks or in another kernel, may round differently. Then no element
/// would equal the picked one. So both sides must come from one computation of each sum.
struct Tie {
  const ir::Op* test = nullptr;
  const ir::Op* pick = nullptr;
  std::vector<const ir::Op*> sums;  ///< The nearest ops behind both sides whose rounding can change.
};

/// The ties of a function, fused or not.
class Ties {
 public:
  explicit Ties(const ir::Function& function);

  /// With each op replaced by the one of `block` that is or holds it. Sums outside the block are left out,
  /// and so are the ties whose test is outside or that have no sum left. A pick outside is null.
  std::vector<Tie> seen_from(const ir::Block& block) const;

 private:
  struct Place {
    const ir::Block* block = nullptr;
    const ir::Op* holder = nullptr;
    ir::Value source;  ///< What a loop gives to an argument.
  };

  void note_places(const ir::Block& block, const ir::Op* holder);
  template <class Visit>
  void walk_back(ir::Value start, const Visit& goes_on) const;
  const ir::Op* pick_behind(ir::Value value) const;
  std::vector<const ir::Op*> sums_behind(ir::Value value) const;

  ir::IdTable<Place> places_;
  std::vector<Tie> ties_;
};

}  // namespace gradplan::passes
