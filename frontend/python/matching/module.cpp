// Methods of the classes in _replay/. Each does what is usual for a call along a known path, and leaves the
// rest to the class's own Python.

#include <span>

#include "frontend/python/matching/keys.h"
#include "frontend/python/matching/trail.h"

namespace gradplan::matching {
namespace {

struct Entry {
  PyObject* function = nullptr;
  PyObject* args = nullptr;
  PyObject* kwargs = Py_None;
  bool is_indexing = false;
  PyObject* may_lack = Py_False;

  Object keywords() const { return kwargs != Py_None ? Object::shared(kwargs) : Object(PyDict_New()); }
};

bool is_raising(PyObject* kind) { return PyErr_ExceptionMatches(kind) != 0; }
Py_ssize_t as_size(PyObject* number) { return checked(PyLong_AsSsize_t(number)); }

Object key_of_modes() {
  static PyObject* const no = tuple_of(Py_False).release();
  const bool is_usual = is_true(call_function(bound<"is_grad_enabled">())) &&
                        !is_true(call_function(bound<"is_any_autocast_enabled">())) &&
                        Object(PyObject_CallObject(bound<"saved_tensors_hooks">(), no)) == Py_None;
  return call_function(is_usual ? bound<"default_dtype">() : bound<"modes_key">());
}

Object key_of(Call& call, const Entry& entry) {
  const bool takes_ints = contains(bound<"takes_ints">(), entry.function);
  const Object modes = key_of_modes();
  const Object args =
      entry.is_indexing ? key_of_indexing(call, entry.args) : key_of_values(call, entry.args, takes_ints);
  if (!is_true(entry.kwargs)) return tuple_of(entry.function, modes, args, call[Call::is_beneath]);
  const Object values = key_of_values(call, Object(PyMapping_Values(entry.kwargs)), takes_ints);
  return tuple_of(entry.function, modes, args, tuple_of(Object(PySequence_Tuple(entry.kwargs)), values));
}

/// Null if an argument has needed an entry of its own first, which it now has.
Object key_or_rewind(Call& call, const Entry& entry) {
  try {
    return key_of(call, entry);
  } catch (const Raised&) {
    const bool is_unborn = is_raising(bound<"Unborn">());
    Exception exception;
    call_method<"_rewind">(call);
    if (!is_unborn) exception.raise_again();
    call_method<"log">(get<"number">(exception.value()));
    return {};
  }
}

/// Whether the node needs no more thought. To compare a key is quicker than to hash it.
bool serves(Call& call, PyObject* node, PyObject* key, Trail& trail) {
  if (node == Py_None) return false;
  const Object own_key = get<"key">(node);
  trail.note(node);
  trail.note_tuples(own_key);
  if (!are_equal(own_key, key) || PyDict_Size(call[Call::shared]) != 0) return false;
  if (!is_true(get<"is_checked">(node))) return true;
  const Object guards = get<"guards">(node);
  const Object numbers = get<"numbers">(node);
  trail.note(guards);
  trail.note(numbers);
  if (is_true(guards)) return false;
  // Equal keys have equally many numbers.
  const Py_ssize_t count = checked(PyList_Size(numbers));
  const Py_ssize_t first = PyList_Size(call[Call::numbers]) - count;
  return are_equal(numbers, Object(PyList_GetSlice(call[Call::numbers], first, first + count)));
}

Object enter(Call& call, PyObject* node, Trail& trail) {
  Object proxy = get<"proxy">(node);
  if (proxy == Py_None) return call_method<"_answer">(call, node);
  const Object ref = Object::shared(PyList_GetItem(bound<"refs">(), PyList_Size(call[Call::tensors])));
  trail.note(proxy);
  trail.note(ref);
  call.set(Call::node, node);
  checked(PyDict_SetItem(call[Call::refs], Object(PyLong_FromVoidPtr(proxy)), ref));
  append(call[Call::tensors], proxy);
  return proxy;
}

Object emit_while_locked(Call& call, const Entry& entry) {
  while (!is_true(call[Call::is_eager])) {
    const Object key = key_or_rewind(call, entry);
    if (key == nullptr) continue;
    Trail trail(call[Call::trail], as_size(get<"depth">(call[Call::node])));
    Object node = get<"latest">(call[Call::node]);
    if (!serves(call, node, key, trail)) node = call_method<"_find">(call, key, entry.may_lack);
    if (node == Py_None) continue;
    Object result = enter(call, node, trail);
    trail.keep();
    return result;
  }
  return call_method<"in_eager">(call, entry.function, entry.args, entry.kwargs);
}

Object emit(Call& call, const Entry& entry) {
  call_function(call[Call::acquire]);
  Object result;
  try {
    result = emit_while_locked(call, entry);
  } catch (const Raised&) {
    Exception exception;
    call_function(call[Call::release]);
    exception.raise_again();
  }
  call_function(call[Call::release]);
  return result;
}

bool is_unusual(Call& call) {
  return is_true(call[Call::replacements]) ||
         as_size(call_function(bound<"operator_mode_count">())) > as_size(call[Call::operator_modes]) ||
         is_true(call_function(bound<"in_transform">()));
}

Object on_torch_function(PyObject* mode, const Entry& entry) {
  const auto& [function, args, kwargs, is_indexing, may_lack] = entry;
  PyObject* handler = find(bound<"handlers">(), function);
  if (handler == bound<"query">())
    return Object(
        PyObject_Call(function, Object(PySequence_Tuple(args)), kwargs != Py_None ? kwargs : nullptr));
  const Object owner = get<"_call">(mode);
  Call& call = Call::of(owner);
  if (is_true(call[Call::is_passive]))
    return call_method<"_run_in_eager">(mode, function, args, entry.keywords());
  Object kind;
  Object cause;
  try {
    if (is_unusual(call)) {
      Object result = call_method<"_handle_unusual">(mode, function, args, entry.keywords());
      if (result != bound<"as_usual">()) return result;
    }
    return handler != nullptr ? call_function(handler, owner, function, args, entry.keywords())
                              : emit(call, entry);
  } catch (const Raised&) {
    if (!is_raising(bound<"Diversion">())) throw;
    // Its traceback must not outlive this, or the proxies in those frames would count as kept.
    const Exception diversion;
    kind = Object::shared(type_of(diversion.value()));
    cause = get<"cause">(diversion.value());
  }
  return call_method<"_divert">(mode, kind, cause, function, args, entry.keywords());
}

using Arguments = std::span<PyObject* const>;

PyObject* optional(Arguments given, size_t index, PyObject* otherwise) {
  return index < given.size() ? given[index] : otherwise;
}

Object key_method(PyObject* call, Arguments given) {
  return key_of_values(Call::of(call), given[0], is_true(given[1]));
}

Object emit_method(PyObject* call, Arguments given) {
  return emit(Call::of(call), {given[0], given[1], optional(given, 2, Py_None),
                               is_true(optional(given, 3, Py_False)), optional(given, 4, Py_False)});
}

Object torch_function_method(PyObject* mode, Arguments given) {
  static PyObject* const nothing = PyTuple_New(0);
  return on_torch_function(
      mode, {given[0], optional(given, 2, nothing), optional(given, 3, Py_None), false, Py_True});
}

template <Object (*Method)(PyObject*, Arguments)>
PyObject* from_python(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  if (count < 2) return PyErr_Format(PyExc_TypeError, "expected at least 2 arguments, got %zd", count);
  try {
    return Method(self, Arguments(arguments, count)).release();
  } catch (const Raised&) {
    return nullptr;
  }
}

template <Object (*Method)(PyObject*, Arguments)>
PyMethodDef method_named(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&from_python<Method>)),
          METH_FASTCALL};
}

Object make_module() {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "gradplan_matching", nullptr, -1};
  static std::array of_call{method_named<key_method>("key"), method_named<emit_method>("emit"),
                            PyMethodDef{}};
  static PyMethodDef of_mode = method_named<torch_function_method>("__torch_function__");
  Object module(PyModule_Create(&definition));
  checked(PyModule_AddObjectRef(module, "bound", bound_objects()));
  checked(PyModule_AddObjectRef(module, "NativeCall", make_call_type(of_call.data())));
  checked(PyModule_AddObjectRef(module, "torch_function",
                                Object(PyDescr_NewMethod(&PyBaseObject_Type, &of_mode))));
  return module;
}

}  // namespace

PyObject* bound_objects() {
  static PyObject* const objects = PyDict_New();
  return objects;
}

}  // namespace gradplan::matching

// NOLINTNEXTLINE(readability-identifier-naming, misc-use-internal-linkage): Python looks for this name
PyMODINIT_FUNC PyInit_gradplan_matching() {
  try {
    return gradplan::matching::make_module().release();
  } catch (const gradplan::matching::Raised&) {
    return nullptr;
  }
}
