"""Holds any pipeline to the law of resuming."""

import json
from itertools import islice


def stored(state):
    """Through JSON, which takes only plain data, and shares nothing with the first run."""
    return json.loads(json.dumps(state))


def resumed(pipe, state):
    iterator = iter(pipe)
    iterator.load_state_dict(stored(state))
    return iterator


def assert_resumes(build, cuts=None, epoch=0, read=lambda item: item, same=lambda items: items):
    """After each of `cuts` items of `epoch`, by default after every one and after the end.

    The resumed pass is itself broken off and resumed, and the epoch after it must agree too.
    """

    def take(iterator, count=None):
        return [read(item) for item in islice(iterator, count)]

    pipe = build()
    for _ in range(epoch):
        take(pipe)
    iterator, items = iter(pipe), []
    states = [iterator.state_dict()]
    for item in iterator:
        items.append(read(item))
        states.append(iterator.state_dict() if cuts is None or len(items) in cuts else None)
    states.append(iterator.state_dict())
    following = take(pipe)
    for cut, state in enumerate(states):
        if state is None:
            continue
        iterator = resumed(build(), state)
        assert stored(iterator.state_dict()) == stored(state)
        some = take(iterator, 1 + cut % 3)
        state = iterator.state_dict()  # first, as `build` may rewrite what is being read ahead
        iterator = resumed(again := build(), state)
        assert same(some + take(iterator)) == same(items[cut:]), f"after {cut} items"
        assert same(take(again)) == same(following), f"the next epoch, after {cut} items"
    return items
