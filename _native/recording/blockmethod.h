/* `__enter__` and `__exit__` for a type whose `with` blocks are very short.

   Binding an ordinary method allocates a garbage-collected object, and a `with` binds two: that
   is half the cost of a span. These bind to a small object that is used again. */
#ifndef PIPESPAN_BLOCKMETHOD_H
#define PIPESPAN_BLOCKMETHOD_H

#include <Python.h>
#include <stddef.h>

typedef PyObject *(*ps_method_body)(PyObject *self, PyObject *const *args);

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    ps_method_body body;
    Py_ssize_t arity;
    PyTypeObject *owner;
    PyObject *self; /* NULL until bound */
} ps_method;

static PyTypeObject ps_method_type;
static ps_method *ps_spare[16];
static int ps_spare_count;

static PyObject *ps_method_call(PyObject *op, PyObject *const *args, size_t n, PyObject *names) {
    ps_method *method = (ps_method *)op;
    PyObject *self = method->self;
    Py_ssize_t count = PyVectorcall_NARGS(n);
    if (!self && count > 0 && PyObject_TypeCheck(args[0], method->owner)) {
        self = *args++;
        count--;
    }
    if (!self || count != method->arity || (names && PyTuple_GET_SIZE(names))) {
        return PyErr_Format(PyExc_TypeError, "expected a span and %zd positional arguments",
                            method->arity);
    }
    return method->body(self, args);
}

static PyObject *ps_method_new(PyTypeObject *owner, ps_method_body body, Py_ssize_t arity,
                               PyObject *self) {
    ps_method *method = ps_spare_count ? ps_spare[--ps_spare_count] : PyObject_Malloc(sizeof *method);
    if (!method) return PyErr_NoMemory();
    PyObject_Init((PyObject *)method, &ps_method_type);
    method->vectorcall = ps_method_call;
    method->body = body;
    method->arity = arity;
    method->owner = owner;
    Py_XINCREF(self);
    method->self = self;
    return (PyObject *)method;
}

static PyObject *ps_method_bind(PyObject *op, PyObject *self, PyObject *type) {
    ps_method *method = (ps_method *)op;
    if (!self || method->self || !PyObject_TypeCheck(self, method->owner)) return Py_NewRef(op);
    return ps_method_new(method->owner, method->body, method->arity, self);
}

static void ps_method_dealloc(PyObject *op) {
    PyObject *self = ((ps_method *)op)->self;
    if (ps_spare_count < 16) {
        ps_spare[ps_spare_count++] = (ps_method *)op;
    } else {
        PyObject_Free(op);
    }
    Py_XDECREF(self);
}

static PyTypeObject ps_method_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "_native.recording.span.block_method",
    .tp_basicsize = sizeof(ps_method),
    .tp_dealloc = ps_method_dealloc,
    .tp_vectorcall_offset = offsetof(ps_method, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_descr_get = ps_method_bind,
};

static int ps_add_method(PyObject *type, const char *name, ps_method_body body, Py_ssize_t arity) {
    PyTypeObject *owner = (PyTypeObject *)type;
    PyObject *method;
    int failed;
    if (PyType_Ready(&ps_method_type) < 0) return -1;
    if (!(method = ps_method_new(owner, body, arity, NULL))) return -1;
    failed = PyDict_SetItemString(owner->tp_dict, name, method);
    Py_DECREF(method);
    PyType_Modified(owner);
    return failed;
}

#endif
