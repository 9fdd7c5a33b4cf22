#pragma once

#include "frontend/python/matching/object.h"

namespace gradplan::matching {

/// The base of the Python class `Call`. These of its attributes are here because every torch call reads them,
/// and to look each up by name would take most of the time.
struct Call {
  enum Field : uint8_t {
    tensors,
    numbers,
    refs,
    node,
    trail,
    shared,
    acquire,
    release,
    is_eager,
    is_passive,
    is_beneath,
    replacements,
    operator_modes,
    count
  };
  static constexpr std::array<const char*, count> kNames{
      "tensors", "numbers",  "refs",       "node",       "trail",        "shared",        "acquire",
      "release", "is_eager", "is_passive", "is_beneath", "replacements", "operator_modes"};

  static Call& of(PyObject* object) { return *reinterpret_cast<Call*>(object); }
  operator PyObject*() { return &head; }

  /// It is borrowed, and so lasts only until Python runs.
  PyObject* operator[](Field field) const {
    if (fields[field] != nullptr) return fields[field];
    PyErr_SetString(PyExc_AttributeError, kNames[field]);
    throw Raised();
  }
  void set(Field field, PyObject* value) { Py_XDECREF(std::exchange(fields[field], Py_NewRef(value))); }

  PyObject head;
  std::array<PyObject*, count> fields;
};

/// Makes the type, with these methods.
Object make_call_type(PyMethodDef* methods);

}  // namespace gradplan::matching
