import time
import timeit


def within(seconds, work):
    """By this thread's CPU time and the best of three tries, since the machine may be busy."""
    return any(timeit.timeit(work, timer=time.thread_time, number=1) < seconds for _ in range(3))
