"""Adds the totals of a finished journal to an open one, so that its files can go."""

from libc.stdint cimport int64_t

from _native.journal cimport tally_rows
from _native.journal.writer cimport Journal, Key, Site
from _native.journal.layout cimport BACKGROUND, Totals
from _native.recording.recorder cimport Frame, add_slow

from _native.journal.tally_rows import add_to_process
from _native.journal.totals import COUNTERS, parse

LOST_SPANS = "lost spans"  # a tally


def absorb(Journal journal not None, bytes data not None):
    """`data` is a `.totals` file. Its spans count as dropped, and its history is not kept."""
    cdef Totals* totals
    cdef int64_t* values
    raw, sites = parse(data), []
    outcomes = "items", "exhausted", "errors", "cancelled"
    spans = sum([each["sums"][name] for each in raw["sites"] for name in outcomes])
    if not 0 <= spans < 1 << 62:
        raise ValueError("its counters are damaged")
    for each in raw["sites"]:
        sites.append(Site(each["key"], each["definition"]))
        journal.bind(sites[-1])
        add_site((<Site>sites[-1]).totals, each)
    for site, each in zip(sites, raw["sites"]):
        totals = (<Site>site).totals
        if totals.caller < 0 <= each["caller"] < len(sites):
            totals.caller = (<Site>sites[each["caller"]]).totals.site
    for number, name, note, numbers in raw["tallies"]:
        number = (<Site>sites[number]).totals.site if 0 <= number < len(sites) else -1
        values = tally_rows.find(journal, number, name)
        if values == NULL:
            values = tally_rows.create(journal, number, name, note, len(numbers))
        elif "line:" not in name:  # the others are readings, and the first one stays
            continue
        for index in range(0 if values == NULL else min(len(numbers), tally_rows.length(values))):
            values[index] += <int64_t>numbers[index]
    add_to_process(journal, LOST_SPANS, [spans])


cdef int add_site(Totals* totals, dict site) except -1:
    cdef Frame frame
    cdef Key key
    cdef int index
    for index, name in enumerate(COUNTERS):
        (<int64_t*>&totals.sums)[index] += <int64_t>site["sums"][name]
    for index, count in site["histogram"].items():
        totals.histogram[index] += <int64_t>count
    totals.ended = max(totals.ended, <int64_t>site["ended"])
    for slow in site["slowest"]:
        if slow["duration_ns"] > totals.slow_floor:
            key = None
            if slow["key"] is not None:
                key = Key()
                key.text, key.number = slow["key"].encode(), -1
            frame.start, frame.item = slow["start_ns"], slow["item"]
            flags = BACKGROUND if slow["background"] else 0
            add_slow(totals, &frame, slow["duration_ns"], slow["step"], flags, key)
    return 0
