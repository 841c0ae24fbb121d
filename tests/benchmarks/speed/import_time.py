"""Time of `import fracax` in a new interpreter, relative to `import optax`."""

import functools
import subprocess
import sys

import pandas as pd

from tests.benchmarks import timing


def import_in_subprocess(module_name):
    subprocess.run([sys.executable, "-c", f"import {module_name}"], check=True)


def measure_import_time(round_count):
    import_fns = {
        module_name: functools.partial(import_in_subprocess, module_name)
        for module_name in ("fracax", "optax")
    }
    times_ms = timing.time_interleaved(import_fns, round_count)
    relative_time = timing.compute_median_ratio(times_ms["fracax"], times_ms["optax"])
    row = {
        "import time (ms)": timing.format_times(times_ms["fracax"]),
        "time relative to Optax": relative_time,
    }
    return pd.DataFrame([row])
