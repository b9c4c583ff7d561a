# cython: binding=True
"""The lookups of the map-style pipes. Compiled, they make up for the wrapper that times them."""


def of_sequence(pipe, index):
    return pipe.sequence[index]


def mapped(pipe, index):
    return pipe.fn(pipe.datapipe[index])


def zipped(pipe, index):
    return tuple([each[index] for each in pipe.datapipes])


def column(pipe, index):
    return pipe.datapipe[index][pipe.column]


def concatenated(pipe, index):
    position = index + len(pipe) if index < 0 else index
    for each in pipe.datapipes if position >= 0 else ():
        length = len(each)
        if position < length:
            return each[position]
        position -= length
    raise IndexError(f"index {index} is out of range")


def cached(pipe, index):
    cache = pipe.cache
    if index not in cache:
        return cache.setdefault(index, pipe.source_dp[index])  # one item for all threads
    return cache[index]


def batch(pipe, index):
    source, size, items = pipe.datapipe, pipe.batch_size, []
    try:
        for position in range(index * size, (index + 1) * size):
            items.append(source[position])
    except IndexError as error:
        if pipe.drop_last or not items:
            raise IndexError(f"there is no batch {index}") from error
    return pipe.wrapper_class(items)
