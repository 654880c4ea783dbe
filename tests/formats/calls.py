import cProfile
from collections import Counter


def calls(work):
    """How often the work calls each function, be it Python's or built in."""
    with cProfile.Profile() as profile:
        work()
    counts = Counter()
    for entry in profile.getstats():
        counts[getattr(entry.code, "co_qualname", entry.code)] += entry.callcount
    return counts
