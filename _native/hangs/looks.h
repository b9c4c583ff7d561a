/* Describes another thread of this process as JSON, without the GIL and without disturbing it.

   That thread may be running, so any pointer may be stale. Nothing is read through one directly. */
#ifndef PIPESPAN_LOOKS_H
#define PIPESPAN_LOOKS_H

#include "platform.h"
#include <frameobject.h>
#include <stdarg.h>
#if defined(__APPLE__)
#include <mach/mach.h>
#endif

#if PY_VERSION_HEX < 0x030E0000 && !defined(Py_GIL_DISABLED)
#define PS_KNOWN_PYTHON 1
#else
#define PS_KNOWN_PYTHON 0
#endif
#if PS_KNOWN_PYTHON && PY_VERSION_HEX >= 0x030B0000
#ifndef Py_BUILD_CORE
#define Py_BUILD_CORE 1
#endif
#include <internal/pycore_frame.h>
#endif

#define PS_DEEPEST 20000
#define PS_FRAMES_AT_EACH_END 64
#define PS_LONGEST_NAME 400

typedef struct {
    int pipe[2];
    size_t size; /* sizeof text once something has not fitted */
    char text[1 << 16];
    struct {
        PyBytesObject head;
        char rest[1 << 17];
    } table;
} ps_Look;

static inline int ps_begin_look(ps_Look *look) {
    look->size = 0;
    if (pipe(look->pipe)) return 0;
    for (int i = 0; i < 2; i++) {
        fcntl(look->pipe[i], F_SETFD, FD_CLOEXEC);
        fcntl(look->pipe[i], F_SETFL, O_NONBLOCK);
    }
    return 1;
}

/* Says whether the text is whole. */
static inline int ps_end_look(ps_Look *look) {
    close(look->pipe[0]);
    close(look->pipe[1]);
    return look->size < sizeof look->text;
}

#ifdef __SANITIZE_ADDRESS__ /* it would report the stale addresses that the kernel is there for */
#include <sys/syscall.h>
#define ps_write(...) syscall(SYS_write, __VA_ARGS__)
#else
#define ps_write write
#endif

/* memcpy through a pipe, where a bad address is an errno. Unlike ptrace, it is always allowed. */
static inline int ps_peek(ps_Look *look, void *into, const void *from, size_t size) {
    for (size_t done = 0; done < size;) {
        size_t part = size - done < 4096 ? size - done : 4096;
        ssize_t sent = from ? ps_write(look->pipe[1], (const char *)from + done, part) : -1;
        if (sent <= 0 || read(look->pipe[0], (char *)into + done, sent) != sent) return 0;
        done += sent;
    }
    return 1;
}

static inline void ps_say(ps_Look *look, const char *format, ...) {
    size_t room = sizeof look->text - look->size, needed;
    va_list values;
    va_start(values, format);
    needed = vsnprintf(look->text + look->size, room, format, values);
    va_end(values);
    look->size += needed < room ? needed : room;
}

/* The end of a text with `width` bytes to a character, or of UTF-8 if that is 0. */
static inline void ps_say_text(ps_Look *look, const char *from, int64_t count, int width) {
    Py_UCS4 copy[PS_LONGEST_NAME];
    int step = width ? width : 1;
    if (count > PS_LONGEST_NAME) from += (count - PS_LONGEST_NAME) * step, count = PS_LONGEST_NAME;
    if (count < 0 || !ps_peek(look, copy, from, count * step)) count = 0;
    ps_say(look, "\"");
    for (int64_t i = 0; i < count; i++) {
        Py_UCS4 c = step == 1 ? ((Py_UCS1 *)copy)[i] : step == 2 ? ((Py_UCS2 *)copy)[i] : copy[i];
        if (c >= ' ' && c != '"' && c != '\\' && (c < 128 || !width)) ps_say(look, "%c", (int)c);
        else if (c < 0x10000) ps_say(look, "\\u%04x", c);
        else ps_say(look, "\\u%04x\\u%04x", 0xD800 | ((c - 0x10000) >> 10 & 1023), 0xDC00 | (c & 1023));
    }
    ps_say(look, "\"");
}

static inline void ps_say_bytes(ps_Look *look, PyObject *bytes) {
    PyVarObject head;
    int known = ps_peek(look, &head, bytes, sizeof head) && head.ob_base.ob_type == &PyBytes_Type;
    ps_say_text(look, (char *)bytes + offsetof(PyBytesObject, ob_sval), known ? head.ob_size : 0, 0);
}

#if PS_KNOWN_PYTHON

static inline void ps_say_str(ps_Look *look, PyObject *text) {
    PyASCIIObject head = {0};
    int known = ps_peek(look, &head, text, sizeof head) && head.ob_base.ob_type == &PyUnicode_Type &&
                head.state.compact && head.state.kind <= 4;
    size_t offset = head.state.ascii ? sizeof head : sizeof(PyCompactUnicodeObject);
    ps_say_text(look, (char *)text + offset, known ? head.length : 0, known ? head.state.kind : 1);
}

/* Python decodes its own table of lines, from copies. 0 if it is unknown. */
static inline int ps_line(ps_Look *look, PyCodeObject *copy, int offset) {
    PyVarObject *head = &look->table.head.ob_base;
    char *table = (char *)&look->table + offsetof(PyBytesObject, ob_sval);
    if (!ps_peek(look, head, copy->co_linetable, sizeof *head) || head->ob_size < 0 ||
        head->ob_base.ob_type != &PyBytes_Type || (size_t)head->ob_size > sizeof look->table.rest - 64 ||
        !ps_peek(look, table, PyBytes_AS_STRING(copy->co_linetable), head->ob_size))
        return 0;
    memset(table + head->ob_size, 0, 32);
    copy->co_linetable = (PyObject *)&look->table;
#if PY_VERSION_HEX >= 0x030C0000
    copy->_co_monitoring = NULL;
#elif PY_VERSION_HEX >= 0x030B0000
    copy->_co_linearray = NULL;
#endif
    return Py_MAX(0, PyCode_Addr2Line(copy, offset));
}

typedef struct {
    PyCodeObject *code;
    int offset; /* of its instruction, in bytes */
} ps_Place;

/* Stores where the frames are, the innermost first, with those after the first `half` in a ring.
   Returns their number, or -1 if the stack changed too much meanwhile. */
static inline int ps_find_places(ps_Look *look, PyThreadState *state, ps_Place *places, int half) {
    ps_Place place;
    int count = 0;
#if PY_VERSION_HEX < 0x030B0000
    PyFrameObject frame, *next = state->frame;
#elif PY_VERSION_HEX < 0x030D0000
    _PyInterpreterFrame frame, *next;
    if (!ps_peek(look, &next, &state->cframe->current_frame, sizeof next)) return -1;
#else
    _PyInterpreterFrame frame, *next = state->current_frame;
#endif
    for (int depth = 0; next && depth < PS_DEEPEST; depth++) {
        if (!ps_peek(look, &frame, next, sizeof frame)) return -1;
#if PY_VERSION_HEX < 0x030B0000
        next = frame.f_back;
        place = (ps_Place){frame.f_code, frame.f_lasti * 2};
#else
        next = frame.previous;
#if PY_VERSION_HEX >= 0x030C0000
        if (frame.owner == FRAME_OWNED_BY_CSTACK) continue;
#endif
#if PY_VERSION_HEX < 0x030D0000
        place = (ps_Place){frame.f_code, (uintptr_t)frame.prev_instr};
#else
        place = (ps_Place){(PyCodeObject *)frame.f_executable, (uintptr_t)frame.instr_ptr};
#endif
        place.offset -= (uintptr_t)place.code + offsetof(PyCodeObject, co_code_adaptive);
#endif
        places[count < half ? count : half + count % half] = place;
        count++;
    }
    return count;
}

/* Says `[file, function, line]` for each frame, but not for the middle of a deep stack. Returns a
   digest of where they are, or 0 if they could not be read. */
static inline uint64_t ps_say_stack(ps_Look *look, PyThreadState *state) {
    enum { half = PS_FRAMES_AT_EACH_END };
    ps_Place places[2 * half], place;
    PyCodeObject code;
    uint64_t digest = 1;
    int count = ps_find_places(look, state, places, half);
    for (int i = 0; i < count && look->size < sizeof look->text - 16384; i++) {
        if (i >= half && i < count - half) continue;
        place = places[i < half ? i : half + i % half];
        if (!ps_peek(look, &code, place.code, sizeof code) || ((PyObject *)&code)->ob_type != &PyCode_Type)
            return 0;
        ps_say(look, i ? ",[" : "[");
        ps_say_str(look, code.co_filename);
        ps_say(look, ",");
#if PY_VERSION_HEX < 0x030B0000
        ps_say_str(look, code.co_name);
#else
        ps_say_str(look, code.co_qualname);
#endif
        ps_say(look, ",%d]", ps_line(look, &code, place.offset));
        digest = ((digest ^ (uintptr_t)place.code) * 0x100000001B3 + place.offset) | (uint64_t)1 << 63;
    }
    return count < 0 ? 0 : digest;
}

#if PY_VERSION_HEX < 0x030C0000
#define ps_holds_gil(state) (_PyThreadState_UncheckedGet() == (state))
#else
#define ps_holds_gil(state) ((state)->_status.active)
#endif

/* With the GIL: hands this thread's trace function to another. Python has no call for that which
   runs audit hooks first, and while they run the other thread may end. */
static inline int ps_hand_over_trace(PyThreadState *to) {
    PyThreadState *own = PyThreadState_Get();
    if (own->c_tracefunc == to->c_tracefunc) return 1;
    if (!own->c_tracefunc || to->c_tracefunc || to->tracing) return 0;
    to->c_tracefunc = own->c_tracefunc;
    own->c_tracefunc = NULL;
#if PY_VERSION_HEX < 0x030C0000
    to->cframe->use_tracing = own->cframe->use_tracing;
    own->cframe->use_tracing = 0;
#endif
    return 1;
}

#else
#define ps_say_stack(look, state) ((uint64_t)1)
#define ps_holds_gil(state) 0
#define ps_hand_over_trace(to) 0
#endif

/* How long a living thread has run or been ready to; -1 where it is unknown. */
static inline int64_t ps_busy_ns(pthread_t thread, int64_t tid) {
#if defined(__APPLE__)
    thread_basic_info_data_t info;
    mach_msg_type_number_t count = THREAD_BASIC_INFO_COUNT;
    if (thread_info(pthread_mach_thread_np(thread), THREAD_BASIC_INFO, (thread_info_t)&info, &count))
        return -1;
    return ((int64_t)info.user_time.seconds + info.system_time.seconds) * 1000000000 +
           ((int64_t)info.user_time.microseconds + info.system_time.microseconds) * 1000;
#else
    int64_t ran, queued, cpu = ps_cpu_of_thread(tid);
    ps_thread_state(tid, &ran, &queued);
    return cpu < 0 ? -1 : cpu + queued;
#endif
}

#endif
