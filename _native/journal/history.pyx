"""Copies of the stages' counters at up to 128 moments, which thin out as they age."""

cimport cython
from libc.stdlib cimport free, realloc
from libc.string cimport memmove, memset

from _native.system cimport platform
from _native.journal.arena cimport watch_mappings
from _native.journal.layout cimport COLUMN, HISTORY, Entry, Moment

cdef enum:
    MOST_SITES = 256
    MOST_PASSES = 96  # so that a quarter of the moments are left for the time within passes
    FIRST_PASSES = 8  # are never merged
    SHORTEST_PASS_NS = 2_000_000
    SHORTEST_INTERVAL_NS = 50_000_000

cdef int64_t LONGEST_INTERVAL_NS = 10_000_000_000


@cython.final
@cython.no_gc
cdef class History:
    def __cinit__(self, Arena arena not None, int64_t room):
        self.arena, self.room = arena, room

    def __dealloc__(self):
        free(self.tracked)

    cdef int track(self, Totals* totals) except -1:
        cdef Tracked* tracked
        if self.tracked_count == MOST_SITES:
            self.incomplete = True
            return 0
        tracked = <Tracked*>realloc(self.tracked, (self.tracked_count + 1) * sizeof(Tracked))
        if tracked == NULL:
            raise MemoryError()
        memset(&tracked[self.tracked_count], 0, sizeof(Tracked))
        tracked[self.tracked_count].totals = totals
        self.tracked, self.tracked_count = tracked, self.tracked_count + 1
        return 0

    cdef void adopt(self, Moments* stored) noexcept:
        """Go on with what the journal's last writer left."""
        cdef int place, index
        self.stored, self.count, self.pass_count = stored, 0, 0
        for place in range(<int>MOMENTS):
            if stored.moments[place].at == 0:
                continue
            index = self.count
            while index and stored.moments[self.order[index - 1]].at > stored.moments[place].at:
                self.order[index] = self.order[index - 1]
                index -= 1
            self.order[index] = place
            self.count += 1
            self.pass_count += stored.moments[place].begins >= 0

    cdef void adopt_column(self, Column* column) noexcept:
        self.room -= sizeof(Column)
        for index in range(self.tracked_count if 0 <= column.counter < COUNTERS_IN_HISTORY else 0):
            if self.tracked[index].totals.site == column.site:
                self.tracked[index].columns[column.counter] = column

    cdef int64_t interval(self, int64_t now) noexcept:
        cdef int64_t age = now - self.stored.moments[self.order[0]].at if self.count else 0
        return min(max(age // (2 * MOMENTS), <int64_t>SHORTEST_INTERVAL_NS), LONGEST_INTERVAL_NS)

    cdef bint note(self, int64_t now, int64_t begins) except -1:
        """Add a moment, unless it is too soon. `begins` is the site whose pass begins, or -1."""
        cdef Entry* entry
        cdef Moment* moment
        cdef int64_t ended = 0
        cdef int place = 0
        cdef int64_t since = now - self.stored.moments[self.order[self.count - 1]].at \
            if self.count else now
        if since <= 0 or (begins < 0 and since < self.interval(now) // 2):
            return False
        if begins >= 0 and self.pass_count >= MOST_PASSES and since < SHORTEST_PASS_NS:
            return False
        watch_mappings()
        if self.stored == NULL:
            entry = self.arena.reserve(sizeof(Moments))
            self.stored = <Moments*>(entry + 1)
            platform.publish(&entry.kind, HISTORY)
        if self.count == MOMENTS:
            place = self.give_up_a_place(now)
        else:
            while self.stored.moments[place].at:
                place += 1
        moment = &self.stored.moments[place]
        platform.publish(&moment.at, 0)
        for index in range(self.tracked_count):
            self.copy_counters(&self.tracked[index], place)
            ended = max(ended, self.tracked[index].totals.ended)
        moment.ended, moment.begins = ended, begins
        self.stored.incomplete |= self.incomplete
        platform.publish(&moment.at, now)
        self.order[self.count] = place
        self.count += 1
        self.pass_count += begins >= 0
        return True

    cdef int give_up_a_place(self, int64_t now) noexcept:
        """Merge the two windows that are shortest for their age."""
        cdef Moment* moments = self.stored.moments
        cdef bint merge_passes = self.pass_count > MOST_PASSES, begins
        cdef double offset = (now - moments[self.order[0]].at) / 8.0 + 1, least = 1e300, cost
        cdef int64_t until
        cdef int index, chosen = 1, passes = 0, place
        for index in range(1, <int>MOMENTS):
            begins = moments[self.order[index]].begins >= 0
            passes += begins
            if begins != merge_passes or (begins and passes <= FIRST_PASSES):
                continue
            until = moments[self.order[index + 1]].at if index + 1 < MOMENTS else now
            cost = (until - moments[self.order[index - 1]].at) / (now - until + offset)
            if cost < least:
                least, chosen = cost, index
        place = self.order[chosen]
        memmove(self.order + chosen, self.order + chosen + 1, MOMENTS - chosen - 1)
        self.count -= 1
        self.pass_count -= moments[place].begins >= 0
        return place

    cdef int copy_counters(self, Tracked* site, int place) except -1:
        cdef int64_t* counters = <int64_t*>&site.totals.sums
        cdef Entry* entry
        cdef int counter
        for counter in range(<int>COUNTERS_IN_HISTORY):
            if site.columns[counter] == NULL and counters[counter]:
                if self.room < <int64_t>sizeof(Column):
                    self.incomplete = True
                    continue
                entry = self.arena.reserve(sizeof(Column))
                self.room -= sizeof(Column)
                site.columns[counter] = <Column*>(entry + 1)
                site.columns[counter].site = site.totals.site
                site.columns[counter].counter = counter
                platform.publish(&entry.kind, COLUMN)
            if site.columns[counter] != NULL:
                site.columns[counter].values[place] = counters[counter]
        return 0
