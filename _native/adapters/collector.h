/* How near Python's collector is to a full collection. No public function tells. */
#include <Python.h>

#if PY_VERSION_HEX < 0x030E0000
#ifndef Py_BUILD_CORE
#define Py_BUILD_CORE 1
#endif
#undef _PyGC_FINALIZED
#include <internal/pycore_interp.h>

/* It waits until the objects that are new since the last one are a quarter of the older ones. */
static inline Py_ssize_t ps_objects_until_full_collection(void) {
    struct _gc_runtime_state *state = &PyInterpreterState_Get()->gc;
    return state->long_lived_total / 4 - state->long_lived_pending;
}
#else
#define ps_objects_until_full_collection() PY_SSIZE_T_MAX
#endif
