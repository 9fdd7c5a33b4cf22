#pragma once

namespace gradplan {

/// A visitor for std::visit, with one lambda for each alternative. A missing one does not compile.
template <class... Cases>
struct Overloaded : Cases... {  // NOLINT(misc-multiple-inheritance): the bases are only lambdas.
  using Cases::operator()...;
};

}  // namespace gradplan
