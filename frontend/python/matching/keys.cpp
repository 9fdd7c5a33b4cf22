#include "frontend/python/matching/keys.h"

#include <cmath>

namespace gradplan::matching {
namespace {

constexpr Py_ssize_t kUnknownAxis = -1;

template <class Make>
Object tuple_with(Py_ssize_t size, Make make) {
  Object tuple(PyTuple_New(size));
  for (Py_ssize_t i = 0; i < size; ++i) PyTuple_SetItem(tuple, i, make(i).release());
  return tuple;
}

bool is_negative_zero(double value) { return value == 0 && std::signbit(value); }

bool is_int(PyObject* value) { return PyLong_CheckExact(value) || type_of(value) == bound<"int64">(); }

bool is_list_of_ints(PyObject* value) {
  if (!PyList_CheckExact(value)) return false;
  for (Py_ssize_t i = 0; i < PyList_Size(value); ++i) {
    if (!PyLong_CheckExact(PyList_GetItem(value, i))) return false;
  }
  return PyList_Size(value) > 0;
}

/// Unknown if that takes more to tell, as before a mask.
Py_ssize_t axis_after_ellipsis(PyObject* parts, Py_ssize_t place, Py_ssize_t rank) {
  for (Py_ssize_t i = place + 1; i < PyTuple_Size(parts); ++i) {
    PyObject* part = PyTuple_GetItem(parts, i);
    if (part == Py_None) continue;
    if (!PySlice_Check(part) && !is_int(part)) return kUnknownAxis;
    --rank;
  }
  return rank;
}

/// A plan would tell only at the end of the call.
void require_within(PyObject* index, Py_ssize_t axis, Py_ssize_t size) {
  const Py_ssize_t position = PyNumber_AsSsize_t(index, nullptr);
  if (position >= -size && position < size) return;
  PyErr_Format(PyExc_IndexError, "index %S is out of bounds for dimension %zd with size %zd", index, axis,
               size);
  throw Raised();
}

/// A list that holds itself must not overflow the stack.
class Nesting {
 public:
  Nesting() {
    if (Py_EnterRecursiveCall(" in the arguments of a torch function") != 0) throw Raised();
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { Py_LeaveRecursiveCall(); }
};

Object as_number(Call& call, PyObject* number, PyObject* mark) {
  append(call[Call::numbers], number);
  return Object::shared(mark);
}

Object key_of_slice(Call& call, PyObject* slice) {
  const Object parts = tuple_of(get<"start">(slice), get<"stop">(slice), get<"step">(slice));
  return tuple_of(type_of(slice), key_of_values(call, parts, false));
}

Object key_of_value(Call& call, PyObject* value, bool takes_ints) {
  if (PyFloat_CheckExact(value) && !is_negative_zero(PyFloat_AsDouble(value)))
    return as_number(call, value, bound<"float_mark">());
  if (PyLong_CheckExact(value))
    return takes_ints ? as_number(call, value, bound<"int_mark">()) : Object::shared(value);
  PyObject* kind = type_of(value);
  if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
    const Nesting nesting;
    return tuple_of(kind, key_of_values(call, value, false));
  }
  if (PySlice_Check(value)) return key_of_slice(call, value);
  if (PyObject* ref = find(call[Call::refs], Object(PyLong_FromVoidPtr(value)))) return Object::shared(ref);
  if (kind == bound<"Parameter">()) return call_method<"_admit">(call, value);
  if (kind == bound<"Tensor">()) return call_method<"_admit_other">(call, value);
  if (contains(bound<"plain_types">(), kind)) return Object::shared(value);
  if (contains(bound<"marked_types">(), kind)) return tuple_of(kind, value);
  return call_method<"_key_of_other">(call, value, takes_ints ? Py_True : Py_False);
}

/// Null unless the slice has a start, no step and some elements. One plan serves it at every start.
Object key_of_window(Call& call, PyObject* slice, Py_ssize_t size) {
  if (!is_int(get<"start">(slice)) || get<"step">(slice) != Py_None) return {};
  if (const Object end = get<"stop">(slice); end != Py_None && !is_int(end)) return {};
  Py_ssize_t start = 0;
  Py_ssize_t stop = 0;
  Py_ssize_t step = 0;
  checked(PySlice_Unpack(slice, &start, &stop, &step));
  const Py_ssize_t length = PySlice_AdjustIndices(size, &start, &stop, step);
  if (length == 0) return {};
  return as_number(call, Object(PyLong_FromSsize_t(start)),
                   tuple_of(bound<"window_mark">(), Object(PyLong_FromSsize_t(length))));
}

Object key_of_index_parts(Call& call, PyObject* parts, PyObject* tensor) {
  const Object shape = get<"shape">(tensor);
  const Py_ssize_t rank = checked(PyTuple_Size(shape));
  Py_ssize_t axis = 0;
  return tuple_with(PyTuple_Size(parts), [&](Py_ssize_t place) {
    PyObject* part = PyTuple_GetItem(parts, place);
    if (part == Py_Ellipsis) {
      axis = axis_after_ellipsis(parts, place, rank);
    } else if (!PySlice_Check(part) && !is_int(part)) {
      if (part != Py_None) axis = kUnknownAxis;
      if (is_list_of_ints(part)) return key_of_value(call, call_function(bound<"array">(), part), true);
    } else if (axis >= 0 && axis < rank) {
      const Py_ssize_t size = checked(PyLong_AsSsize_t(PyTuple_GetItem(shape, axis++)));
      if (is_int(part)) {
        require_within(part, axis - 1, size);
      } else if (Object window = key_of_window(call, part, size)) {
        return window;
      }
    }
    return key_of_value(call, part, true);
  });
}

}  // namespace

Object key_of_values(Call& call, PyObject* values, bool takes_ints) {
  const Object items(PySequence_Tuple(values));
  return tuple_with(PyTuple_Size(items),
                    [&](Py_ssize_t i) { return key_of_value(call, PyTuple_GetItem(items, i), takes_ints); });
}

Object key_of_indexing(Call& call, PyObject* values) {
  const Object items(PySequence_Tuple(values));
  return tuple_with(PyTuple_Size(items), [&](Py_ssize_t i) {
    PyObject* item = PyTuple_GetItem(items, i);
    PyObject* tensor = PyTuple_GetItem(items, 0);
    if (i != 1) return key_of_value(call, item, true);
    if (PyTuple_CheckExact(item)) return tuple_of(type_of(item), key_of_index_parts(call, item, tensor));
    return Object::shared(PyTuple_GetItem(key_of_index_parts(call, tuple_of(item), tensor), 0));
  });
}

}  // namespace gradplan::matching
