"""Reads a Chrome trace as strictly as Perfetto, which drops what does not nest without a word."""

import collections
import io
import json
from decimal import Decimal

import export


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


class Trace:
    def __init__(self, prof):
        export.to_chrome_trace(prof, stream := io.BytesIO())
        whole = json.loads(stream.getvalue(), parse_float=Decimal, parse_constant=_refuse)
        self.origin = int(whole["otherData"]["origin_unix_ns"])
        self.events = collections.defaultdict(list)
        for event in whole["traceEvents"]:
            self.events[event["ph"]].append(event)
        self.process_names = {e["pid"]: e["args"]["name"] for e in self._named("process_name")}
        self.thread_names = {thread(e): e["args"]["name"] for e in self._named("thread_name")}

    def _named(self, kind):
        return [event for event in self.events["M"] if event["name"] == kind]

    def spans(self):
        """`(name, start_ns, duration_ns)` of each slice and async pair."""
        ends = {(e["pid"], e["id2"]["local"]): e["ts"] for e in self.events["e"]}
        assert len(ends) == len(self.events["e"]) == len(self.events["b"])
        timed = [(e, e["dur"]) for e in self.events["X"]]
        timed += [(e, ends[e["pid"], e["id2"]["local"]] - e["ts"]) for e in self.events["b"]]
        return sorted((e["name"], self.origin + e["ts"] * 1000, dur * 1000) for e, dur in timed)

    def arrows(self):
        """The names of the slices around each arrow's start, and around its end."""
        starts, ends = ({e["id"]: e for e in self.events[phase]} for phase in "sf")
        assert starts.keys() == ends.keys()
        assert len(starts) == len(self.events["s"]) == len(self.events["f"])
        assert all(starts[id]["ts"] <= ends[id]["ts"] for id in starts)
        return [(self._around(starts[id]), self._around(ends[id])) for id in starts]

    def _around(self, point):
        return {
            e["name"]
            for e in self.events["X"]
            if thread(e) == thread(point) and e["ts"] <= point["ts"] < e["ts"] + e["dur"]
        }

    def check_against(self, prof):
        rows = export.to_arrow(prof).to_pylist()
        assert self.spans() == sorted((r["name"], r["start_ns"], r["duration_ns"]) for r in rows)
        open_until = collections.defaultdict(list)
        for event in sorted(self.events["X"], key=lambda e: (e["ts"], -e["dur"])):
            assert thread(event) in self.thread_names and event["pid"] in self.process_names
            stack, end = open_until[thread(event)], event["ts"] + event["dur"]
            while stack and stack[-1] <= event["ts"]:
                stack.pop()
            assert not stack or end <= stack[-1], f"{event} does not nest"
            stack.append(end)
        arrows = self.arrows()
        assert len(arrows) == sum(row["link_id"] is not None for row in rows)
        assert all(source and target for source, target in arrows)


def thread(event):
    return event["pid"], event["tid"]
