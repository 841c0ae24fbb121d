from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "data"


def snapshot_files(directory):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*.json")
    }
