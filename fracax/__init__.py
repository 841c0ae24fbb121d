"""Fractional-order optimizers for JAX."""

from fracax._optimizers.adamp import adamp, sgdp
from fracax._optimizers.alias import (
    fadadelta,
    fadagrad,
    fadam,
    fadamp,
    fadamw,
    fractional,
    frmsprop,
    frprop,
    fsgd,
    fsgdp,
)
from fracax._optimizers.rprop import RpropState, rprop
from fracax._optimizers.sparsifying_adam import sparsifying_adam
from fracax._pruning.params import apply_pruning_mask, prune_params
from fracax._pruning.selection import select_prunable_params
from fracax._pruning.sparsity_report import SparsityReport, compute_sparsity
from fracax._pruning.transform import PruningState, with_pruning
from fracax._transforms.caputo import CaputoState, caputo_factor, scale_by_caputo
from fracax._transforms.grunwald_letnikov import GrunwaldLetnikovState, scale_by_grunwald_letnikov
from fracax._transforms.projection import ProjectionState, with_projection
from fracax._utils.layout import Layout

__all__ = [
    "CaputoState",
    "GrunwaldLetnikovState",
    "Layout",
    "ProjectionState",
    "PruningState",
    "RpropState",
    "SparsityReport",
    "adamp",
    "apply_pruning_mask",
    "caputo_factor",
    "compute_sparsity",
    "fadadelta",
    "fadagrad",
    "fadam",
    "fadamp",
    "fadamw",
    "fractional",
    "frmsprop",
    "frprop",
    "fsgd",
    "fsgdp",
    "prune_params",
    "rprop",
    "scale_by_caputo",
    "scale_by_grunwald_letnikov",
    "select_prunable_params",
    "sgdp",
    "sparsifying_adam",
    "with_projection",
    "with_pruning",
]

# Pickles refer to a class by its `__module__`, so the public path keeps them loadable when a
# private module moves.
for _public_object in (globals()[name] for name in __all__):
    if isinstance(_public_object, type):
        _public_object.__module__ = __name__
