"""Python source without its strings and comments, where people write their tokens.

Each worker reads the whole file of a sampled line, so this has to be far quicker than `tokenize`,
which also refuses a fragment.
"""

cimport cython


cdef enum:
    LONG_NUMBER = 10  # digits; or one less after "0x"


def without_literals(str source not None):
    """Each line keeps its number and its code. A string becomes "..." on each of its lines."""
    cdef Py_ssize_t at = 0, done = 0, end, size = len(source)
    cdef Py_UCS4 letter
    cdef list kept = []
    while at < size:
        letter = letter_at(source, at)
        if letter == "#":
            end = source.find("\n", at)
            end = size if end < 0 else end
            kept.append(source[done:at].rstrip(" \t"))
        elif letter in "'\"":
            end = end_of_string(source, at, is_formatted(source[max(done, at - 3) : at]))
            kept += source[done:at], '"..."\n' * source.count("\n", at, end), '"..."'
        elif letter.isdecimal() and (end := end_of_long_number(source, at)):
            kept += source[done:at], "..."
        else:
            at += 1
            continue
        at = done = end
    return "".join(kept) + source[done:]


@cython.boundscheck(False)
@cython.wraparound(False)
cdef inline Py_UCS4 letter_at(str source, Py_ssize_t at) noexcept:
    return source[at] if 0 <= at < len(source) else 0


cdef inline bint is_of_a_word(Py_UCS4 letter) noexcept:
    return letter == "_" or letter.isalnum()


cdef Py_ssize_t end_of_long_number(str source, Py_ssize_t start) noexcept:
    """0 if none begins there."""
    cdef Py_ssize_t at = start
    cdef Py_UCS4 letter = letter_at(source, start - 1)
    if letter == "." or is_of_a_word(letter):
        return 0
    if letter_at(source, start) == "0" and letter_at(source, start + 1) in "xX":
        at += 2
        letter = letter_at(source, at)
        while letter.isdecimal() or letter in "abcdefABCDEF_":
            at += 1
            letter = letter_at(source, at)
        return at if at - start > LONG_NUMBER else 0
    while letter_at(source, at).isdecimal():
        at += 1
    return at if at - start >= LONG_NUMBER else 0


cdef bint is_formatted(str before) except -1:
    """By the three letters before its quote."""
    cdef Py_ssize_t start = len(before)
    while start and is_of_a_word(letter_at(before, start - 1)):
        start -= 1
    return before[start:].lower() in ("f", "t", "fr", "tr", "rf", "rt")


cdef Py_ssize_t end_of_string(str source, Py_ssize_t start, bint has_fields) noexcept:
    cdef Py_UCS4 letter, quote = letter_at(source, start)
    cdef bint is_long = is_tripled(source, start)
    cdef Py_ssize_t at = start + (3 if is_long else 1)
    while at < len(source):
        letter = letter_at(source, at)
        if letter == quote and (not is_long or is_tripled(source, at)):
            return at + (3 if is_long else 1)
        if letter == "\n" and not is_long:  # it was never closed
            return at
        if letter == "\\" and letter_at(source, at + 1) != "{":
            at += 2
        elif letter == "{" and letter_at(source, at + 1) == "{":
            at += 2
        else:
            at = end_of_field(source, at) if letter == "{" and has_fields else at + 1
    return len(source)


cdef inline bint is_tripled(str source, Py_ssize_t at) noexcept:
    return letter_at(source, at) == letter_at(source, at + 1) == letter_at(source, at + 2)


cdef Py_ssize_t end_of_field(str source, Py_ssize_t at) noexcept:
    cdef int depth = 0
    cdef Py_UCS4 letter
    while at < len(source):
        letter = letter_at(source, at)
        # A quote that pads a value, as in `{n:'>9}`, opens no string.
        if letter == ":" and letter_at(source, at + 1) in "'\"":
            at += 3 if letter_at(source, at + 2) in "<>^=" else 1
        elif letter in "'\"":
            at = end_of_inner_string(source, at)
        else:
            at += 1
            depth += (letter == "{") - (letter == "}")
            if depth == 0:
                break
    return at


cdef Py_ssize_t end_of_inner_string(str source, Py_ssize_t start) noexcept:
    """Just past the quote, if that is not closed on its line."""
    cdef Py_ssize_t at = start + 1
    cdef Py_UCS4 letter
    while at < len(source) and (letter := letter_at(source, at)) != "\n":
        if letter == letter_at(source, start):
            return at + 1
        at += 2 if letter == "\\" and letter_at(source, at + 1) != "\n" else 1
    return start + 1
