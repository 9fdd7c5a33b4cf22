#pragma once

namespace gradplan {

/// A visitor for std::visit, with one lambda for each alternative. A missing one does not compile.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

}  // namespace gradplan
