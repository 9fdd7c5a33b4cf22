#pragma once

#include <Python.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <memory>
#include <utility>

/// What every torch call of a step passes through, as an extension of Python.
namespace gradplan::matching {

/// Python's error indicator says what has happened.
struct Raised {};

/// A string as a template argument.
template <size_t Size>
struct Name {
  constexpr Name(const char (&given)[Size]) { std::copy_n(given, Size, text.begin()); }
  std::array<char, Size> text{};
};

template <Name Text>
PyObject* interned() {
  static PyObject* const string = PyUnicode_InternFromString(Text.text.data());
  return string;
}

/// For the functions of Python that give a negative number when they fail.
template <std::signed_integral Number>
Number checked(Number outcome) {
  if (outcome < 0) throw Raised();
  return outcome;
}

/// Owns a reference.
class Object {
 public:
  Object() = default;
  /// Takes over what a function of Python has returned.
  explicit Object(PyObject* made) : object_(made) {
    if (made == nullptr) throw Raised();
  }
  static Object shared(PyObject* borrowed) {
    Py_XINCREF(borrowed);
    return Object(borrowed);
  }

  operator PyObject*() const { return object_.get(); }
  PyObject* release() { return object_.release(); }

 private:
  struct Drop {
    void operator()(PyObject* object) const { Py_DECREF(object); }
  };
  std::unique_ptr<PyObject, Drop> object_;
};

inline PyObject* type_of(PyObject* object) { return reinterpret_cast<PyObject*>(Py_TYPE(object)); }
inline bool is_true(PyObject* object) { return object != Py_False && checked(PyObject_IsTrue(object)) != 0; }
inline bool are_equal(PyObject* a, PyObject* b) {
  return checked(PyObject_RichCompareBool(a, b, Py_EQ)) != 0;
}
inline bool contains(PyObject* set, PyObject* item) { return checked(PySet_Contains(set, item)) != 0; }
inline void append(PyObject* list, PyObject* item) { checked(PyList_Append(list, item)); }

/// Null if it has none.
inline PyObject* find(PyObject* dict, PyObject* key) {
  PyObject* value = PyDict_GetItemWithError(dict, key);
  if (value == nullptr && PyErr_Occurred() != nullptr) throw Raised();
  return value;
}

template <Name Text>
Object get(PyObject* owner) {
  return Object(PyObject_GetAttr(owner, interned<Text>()));
}

template <class... Items>
Object tuple_of(const Items&... items) {
  return Object(PyTuple_Pack(sizeof...(items), static_cast<PyObject*>(items)...));
}

inline Object call_function(PyObject* function) { return Object(PyObject_CallNoArgs(function)); }

template <class... Arguments>
Object call_function(PyObject* function, const Arguments&... arguments) {
  return Object(PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(arguments)..., nullptr));
}

template <Name Text, class... Arguments>
Object call_method(PyObject* owner, const Arguments&... arguments) {
  return Object(
      PyObject_CallMethodObjArgs(owner, interned<Text>(), static_cast<PyObject*>(arguments)..., nullptr));
}

/// Takes the exception that is being raised, so that Python may run meanwhile.
class Exception {
 public:
  Exception() {
    PyErr_Fetch(&type_, &value_, &traceback_);
    PyErr_NormalizeException(&type_, &value_, &traceback_);
  }
  Exception(const Exception&) = delete;
  Exception& operator=(const Exception&) = delete;
  ~Exception() {
    for (PyObject* part : {type_, value_, traceback_}) Py_XDECREF(part);
  }

  PyObject* value() const { return value_; }
  [[noreturn]] void raise_again() {
    PyErr_Restore(type_, value_, traceback_);
    type_ = value_ = traceback_ = nullptr;
    throw Raised();
  }

 private:
  PyObject* type_ = nullptr;
  PyObject* value_ = nullptr;
  PyObject* traceback_ = nullptr;
};

/// The objects of the Python package that this code needs, by name. Their modules add them.
PyObject* bound_objects();

template <Name Text>
PyObject* bound() {
  static PyObject* const object = Py_XNewRef(PyDict_GetItem(bound_objects(), interned<Text>()));
  return object;
}

}  // namespace gradplan::matching
