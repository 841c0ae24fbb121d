"""Times `python -m fracax.study` with `--jobs 1` and `--jobs 2`. It forwards all arguments."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks import timing


def measure_parallel_speedup(study_arguments):
    """Runs the study with one worker and with two, and returns a one-line report."""
    runs_csv_by_job_count = {}

    def run_study(job_count):
        with tempfile.TemporaryDirectory() as output_directory:
            arguments = [*study_arguments, "--jobs", str(job_count), "--out", output_directory]
            subprocess.run([sys.executable, "-m", "fracax.study", *arguments], check=True)
            runs_csv_by_job_count[job_count] = Path(output_directory, "runs.csv").read_text("utf-8")

    study_fns = {job_count: functools.partial(run_study, job_count) for job_count in (1, 2)}
    times_ms = timing.time_interleaved(study_fns, round_count=1)
    assert runs_csv_by_job_count[1] == runs_csv_by_job_count[2], (
        "runs.csv differs between --jobs 1 and --jobs 2."
    )
    serial_seconds = times_ms[1][0] / 1e3
    parallel_seconds = times_ms[2][0] / 1e3
    return (
        f"--jobs 1: {serial_seconds:.0f} s, --jobs 2: {parallel_seconds:.0f} s, "
        f"speed-up: {serial_seconds / parallel_seconds:.2f}"
    )


if __name__ == "__main__":
    print(measure_parallel_speedup(sys.argv[1:]))
