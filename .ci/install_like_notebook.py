"""Installs fracax by executing each notebook's first cell, and checks what pip changed.

Colab's GPU and TPU plugins match its preinstalled jax, jaxlib and NumPy, so those must not change.
"""

import json
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
PINNED_PACKAGES = ("jax", "jaxlib", "numpy")


def get_pinned_versions():
    return {name: version(name) for name in PINNED_PACKAGES}


def execute_install_cell(notebook_path):
    notebook = json.loads(notebook_path.read_text("utf-8"))
    cell = next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    exec("".join(cell["source"]).replace('SOURCE = ""', f"SOURCE = {str(ROOT)!r}"), {})


if __name__ == "__main__":
    expected = get_pinned_versions()
    for notebook_path in sorted(ROOT.glob("notebooks/*.ipynb")):
        execute_install_cell(notebook_path)
    actual = get_pinned_versions()
    if actual != expected:
        raise SystemExit(f"Installing fracax changed {expected} to {actual}.")
    print(f"Installed fracax {version('fracax')} with flax {version('flax')} and {actual}.")
