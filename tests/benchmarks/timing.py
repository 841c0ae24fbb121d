"""Interleaved timing, so that background load affects every implementation equally."""

import time

import numpy as np

SHORT_CALL_SECONDS = 0.05


def time_call(function):
    """Returns the wall-clock time of `function()` in seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_interleaved(functions, round_count, setup_fn=lambda name: None):
    """Times each function once per round, in round-robin order.

    Args:
        functions: A dict of functions without arguments. Each must block until its result is ready.
        round_count: The number of rounds.
        setup_fn: Called with a function's key before each call of that function. It is not timed.

    Returns:
        For each key of `functions`, an array of `round_count` times in milliseconds.
    """
    times_ms = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            setup_fn(name)
            elapsed_seconds = time_call(function)
            # The cache and thread pool state left by the previous function distorts a short call,
            # so treat that call as a warm-up and use the median of repeated calls.
            if elapsed_seconds < SHORT_CALL_SECONDS:
                repeat_count = min(50, 2 + int(0.02 / elapsed_seconds))
                repeat_seconds = []
                for _ in range(repeat_count):
                    setup_fn(name)
                    repeat_seconds.append(time_call(function))
                elapsed_seconds = np.median(repeat_seconds)
            times_ms[name].append(1e3 * elapsed_seconds)
    return {name: np.array(values) for name, values in times_ms.items()}


def format_times(times):
    """Formats the median, ± half the interquartile range as a percentage of the median."""
    lower_quartile, median, upper_quartile = np.percentile(times, [25, 50, 75])
    rounded_median = float(f"{median:.3g}")
    relative_spread = (upper_quartile - lower_quartile) / 2 / median
    return f"{rounded_median:g} ±{relative_spread:.0%}"


def compute_median_ratio(numerator_times, denominator_times):
    """Returns the median of the per-round ratios."""
    return float(np.median(numerator_times / denominator_times))
