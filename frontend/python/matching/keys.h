#pragma once

#include "frontend/python/matching/call.h"

/// These make the keys that _replay/keys.py describes, and add what they meet to the call's bindings.
namespace gradplan::matching {

Object key_of_values(Call& call, PyObject* values, bool takes_ints);
/// For the arguments of `x[i, j]`, `x[i:i + n]` and `x[[i, j]]`, whose ints may change.
Object key_of_indexing(Call& call, PyObject* values);

}  // namespace gradplan::matching
