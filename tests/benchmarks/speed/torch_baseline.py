"""PyTorch baselines for the named optimizers, with every implementation that may be the fastest."""

import functools
import math

import adamp
import jax
import numpy as np
import torch

DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"
# The size of the first input determines whether `torch.compile` emits a multithreaded kernel.
WARMUP_SIZE = 1 << 20
# fracax name: (PyTorch class, keyword arguments that match fracax's defaults)
OPTIMIZERS = {
    "fsgd": (torch.optim.SGD, {}),
    "fadam": (torch.optim.Adam, {}),
    "fadamw": (torch.optim.AdamW, {"weight_decay": 1e-4}),
    "fadagrad": (torch.optim.Adagrad, {"initial_accumulator_value": 0.1}),
    "fadadelta": (torch.optim.Adadelta, {}),
    "frmsprop": (torch.optim.RMSprop, {"alpha": 0.9}),
    "fadamp": (adamp.AdamP, {}),
    "fsgdp": (adamp.SGDP, {}),
    "frprop": (torch.optim.Rprop, {}),
}


def synchronize_device():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def transpose_layout(key, array):
    """Converts a leaf between Flax's channels-last and PyTorch's channels-first layout."""
    return array if key == "embedding" else array.T


def convert_to_tensors(tree, dtype):
    """Returns the leaves of a NumPy parameter tree as contiguous tensors in PyTorch's layout."""
    arrays = [transpose_layout(key, array) for leaf in tree for key, array in leaf.items()]
    return [
        torch.tensor(np.ascontiguousarray(array), dtype=getattr(torch, dtype), device=DEVICE)
        for array in arrays
    ]


def scale_with_pow(grad, param, exponent, gamma):
    grad.mul_(param.abs().add_(1e-3).pow_(exponent).div_(gamma))


def scale_with_exp_log(grad, param, exponent, gamma):
    grad.mul_(param.abs().add_(1e-3).log_().mul_(exponent).exp_().div_(gamma))


@functools.cache
def compile_caputo_kernels():
    """Returns the eager and the compiled implementations of Caputo scaling, by name."""
    eager_kernels = {"pow": scale_with_pow, "exp-log": scale_with_exp_log}
    kernels = dict(eager_kernels)
    for name, kernel in eager_kernels.items():
        compiled_kernel = torch.compile(kernel, dynamic=True)
        for dtype in torch.float32, torch.bfloat16:
            grad = torch.ones(WARMUP_SIZE, dtype=dtype, device=DEVICE)
            compiled_kernel(grad, torch.ones_like(grad), 0.3, 1.1)
        kernels[f"compiled {name}"] = compiled_kernel
    return kernels


def has_fused_implementation(optimizer_name, dtype):
    if (optimizer_name, dtype, DEVICE) == ("fsgd", "bfloat16", "cpu"):
        return False  # PyTorch 2.13's fused SGD does not update bfloat16 parameters on the CPU.
    if optimizer_name == "fadagrad":
        return DEVICE == "cpu"
    return optimizer_name in ("fsgd", "fadam", "fadamw")


def make_step_fns(optimizer_name, params, dtype, learning_rate, optimizer_kwargs):
    """Returns the `step` method of each implementation of the base optimizer, by name."""
    optimizer_class, default_kwargs = OPTIMIZERS[optimizer_name]
    make_optimizer = functools.partial(
        optimizer_class, params, learning_rate, **default_kwargs, **optimizer_kwargs
    )
    if optimizer_name in ("fadamp", "fsgdp"):
        return {"adamp package": make_optimizer().step}
    if has_fused_implementation(optimizer_name, dtype):
        return {"fused": make_optimizer(fused=True).step}
    return {
        "foreach": make_optimizer(foreach=True).step,
        "loop": make_optimizer(foreach=False).step,
    }


class TorchBaseline:
    """A fractional optimizer in PyTorch, as two stages that are timed separately.

    Attributes:
        transform_fns: Equivalent functions, by name, that transform the gradients in place.
        step_fns: Equivalent functions, by name, that run one step of the base optimizer.
    """

    def __init__(
        self,
        optimizer_name,
        params,
        grads,
        dtype,
        nu,
        learning_rate,
        max_grad_norm=None,
        **optimizer_kwargs,
    ):
        self.nu = nu
        self.max_grad_norm = max_grad_norm
        self.leaf_keys = [key for leaf in params for key in leaf]
        self.params = convert_to_tensors(params, dtype)
        self.original_grads = convert_to_tensors(grads, dtype)
        self.grads = [grad.clone() for grad in self.original_grads]
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad
        self.flat_grads_and_params = [
            (param.grad.view(-1), param.view(-1)) for param in self.params
        ]
        self.transform_fns = {
            name: functools.partial(self._transform_grads, kernel)
            for name, kernel in self._get_kernels().items()
        }
        self.step_fns = make_step_fns(
            optimizer_name, self.params, dtype, learning_rate, optimizer_kwargs
        )

    def _get_kernels(self):
        return compile_caputo_kernels()

    def _transform_grads(self, kernel):
        if self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.params, self.max_grad_norm, foreach=True)
        for grad, param in self.flat_grads_and_params:
            kernel(grad, param, 1 - self.nu, math.gamma(2 - self.nu))

    def reset_grads(self):
        torch._foreach_copy_(self.grads, self.original_grads)
        synchronize_device()

    def run_optimizer_step(self):
        step_fn = next(iter(self.step_fns.values()))
        step_fn()

    def export_params(self):
        """Returns the parameters as float32 NumPy arrays in Flax's layout."""
        return [
            transpose_layout(key, param.float().cpu().numpy())
            for key, param in zip(self.leaf_keys, self.params, strict=True)
        ]

    def run_first_step(self):
        """Asserts that all `transform_fns` agree, runs one step and returns the parameters."""
        scaled_grads = []
        for transform_fn in self.transform_fns.values():
            self.reset_grads()
            transform_fn()
            scaled_grads.append(self.grads[0].float().clone())
        for actual in scaled_grads[1:]:
            torch.testing.assert_close(actual, scaled_grads[0], rtol=0.05, atol=0)
        self.run_optimizer_step()
        return self.export_params()

    def make_blocking_fns(self):
        """Returns `transform_fns` and `step_fns`, each followed by a device synchronization."""

        def call_and_synchronize(function):
            function()
            synchronize_device()

        return {
            name: functools.partial(call_and_synchronize, function)
            for name, function in (self.transform_fns | self.step_fns).items()
        }
