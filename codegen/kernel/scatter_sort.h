#pragma once

#include "codegen/kernel/kernel.h"
#include "passes/target_traits.h"

/// What schedules and emitters need to know of a scatter or a sort.
namespace gradplan::codegen {

/// Whether a sort keeps so few of its terms that most of its time goes to passing over the others.
bool mostly_sifts(const Stage& sort);

/// Whether the stage is a scatter whose results each know their own terms.
bool has_runs(const Stage& stage);
/// `extents` with as many positions on the term axis as a result has terms on average.
ir::Ints extents_with_mean_run(const Stage& scatter, ir::Ints extents);

/// The steps that it takes for each line.
int64_t steps_per_line(const Stage& stage);

/// The fewest positions of a scatter's line that a tile should own. Every tile tests all of the destinations,
/// so the line is cut only as far as that stays a small part of the work.
int64_t line_granule(const Stage& scatter, const passes::TargetTraits& traits);

/// Whether the results could replace `buffer`: nothing reads it but each result's own initial value.
bool can_replace_in_place(const Stage& stage, BufferId buffer);

/// For a scatter, the map that gives its results their initial values, unless they are in place already.
std::optional<Stage> initial_stage(Program& program, const Stage& stage);

/// `extents` with one position on the term axis.
ir::Ints extents_of_results(const Stage& stage, ir::Ints extents);
/// `extents` with one position on the term axis and the line axis.
ir::Ints extents_across_lines(const Stage& stage, ir::Ints extents);

}  // namespace gradplan::codegen
