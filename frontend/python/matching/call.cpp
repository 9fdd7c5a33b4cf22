#include "frontend/python/matching/call.h"

#include <structmember.h>

namespace gradplan::matching {
namespace {

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(type_of(self));
  for (PyObject* field : Call::of(self).fields) Py_VISIT(field);
  return 0;
}

int clear(PyObject* self) {
  for (PyObject*& field : Call::of(self).fields) Py_XDECREF(std::exchange(field, nullptr));
  return 0;
}

void deallocate(PyObject* self) {
  PyObject* type = type_of(self);
  PyObject_GC_UnTrack(self);
  clear(self);
  PyObject_GC_Del(self);
  Py_DECREF(type);
}

}  // namespace

Object make_call_type(PyMethodDef* methods) {
  static std::array<PyMemberDef, Call::count + 1> members{};
  for (size_t i = 0; i < Call::count; ++i) {
    const auto offset = static_cast<Py_ssize_t>(offsetof(Call, fields) + i * sizeof(PyObject*));
    members.at(i) = {Call::kNames.at(i), T_OBJECT_EX, offset};
  }
  std::array slots{PyType_Slot{Py_tp_members, members.data()},
                   PyType_Slot{Py_tp_methods, methods},
                   PyType_Slot{Py_tp_traverse, reinterpret_cast<void*>(&traverse)},
                   PyType_Slot{Py_tp_clear, reinterpret_cast<void*>(&clear)},
                   PyType_Slot{Py_tp_dealloc, reinterpret_cast<void*>(&deallocate)},
                   PyType_Slot{}};
  PyType_Spec spec{"gradplan.NativeCall", sizeof(Call), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots.data()};
  return Object(PyType_FromSpec(&spec));
}

}  // namespace gradplan::matching
