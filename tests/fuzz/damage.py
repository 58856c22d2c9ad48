"""Small changes to valid input, which get further into a parser than noise does."""

from hypothesis import strategies as st

_PLACE = st.integers(0, 0xFFFF)


def edits(insertions, most=3):
    return st.lists(st.tuples(_PLACE, st.integers(0, 3), insertions), max_size=most)


def edited(sequence, changes):
    for place, removed, inserted in changes:
        at = place % (len(sequence) + 1)
        sequence = sequence[:at] + inserted + sequence[at + removed :]
    return sequence


def paths(value):
    """The way to everything inside nested lists and mappings."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (key,)
            yield from ((key, *rest) for rest in paths(value[key]))


def place_in(value, number):
    """One of the places inside, as its container and its key."""
    every = list(paths(value))
    *way, key = every[number % len(every)]
    for step in way:
        value = value[step]
    return value, key
