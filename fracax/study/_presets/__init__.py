"""The built-in tasks of the `--data` option, each with its default candidates."""

from fracax.study._presets import classic, irrelevant, pruned, regression
from fracax.study._presets.preset import Preset

PRESETS: dict[str, Preset] = {
    "digits": classic.DIGITS,
    "mnist": classic.MNIST,
    "har": classic.HAR,
    "sparse": regression.SPARSE,
    "dense": regression.DENSE,
    "irrelevant": irrelevant.IRRELEVANT,
    "pruned": pruned.PRUNED,
}
