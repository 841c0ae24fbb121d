"""PyTorch baselines for the stored Caputo terminals and the Grünwald-Letnikov filter."""

import functools
import math

import torch

from tests.benchmarks.derivative_cases import LEARNING_RATE, NU, compute_filter_coefficients
from tests.benchmarks.speed.torch_baseline import DEVICE, WARMUP_SIZE, TorchBaseline


def scale_with_pow(grad, param, terminal):
    distance = (param - terminal).abs_().add_(1e-3)
    grad.mul_(distance.pow_(1 - NU).div_(math.gamma(2 - NU)))


def scale_with_exp_log(grad, param, terminal):
    log_distance = (param - terminal).abs_().add_(1e-3).log_()
    grad.mul_(log_distance.mul_(1 - NU).exp_().div_(math.gamma(2 - NU)))


def scale_with_pow_and_store(grad, param, terminal):
    scale_with_pow(grad, param, terminal)
    terminal.copy_(param)


def scale_with_exp_log_and_store(grad, param, terminal):
    scale_with_exp_log(grad, param, terminal)
    terminal.copy_(param)


def filter_with_matvec(grad, grad_history, coefficients):
    torch.mv(grad_history.T, coefficients, out=grad)


def filter_with_addcmul(grad, grad_history, coefficients):
    total = coefficients[0] * grad_history[0]
    for index in range(1, len(coefficients)):
        total.addcmul_(grad_history[index], coefficients[index])
    grad.copy_(total)


# The keys are values of `Derivative.terminal`, which is None for the filter.
EAGER_KERNELS = {
    "initial": {"pow": scale_with_pow, "exp-log": scale_with_exp_log},
    "previous": {"pow": scale_with_pow_and_store, "exp-log": scale_with_exp_log_and_store},
    None: {"matvec": filter_with_matvec, "addcmul": filter_with_addcmul},
}


@functools.cache
def compile_derivative_kernels(derivative):
    """Returns the eager and the compiled implementations of `derivative`, by name."""
    if derivative.terminal:
        warmup_shapes = [WARMUP_SIZE] * 3
    else:
        warmup_shapes = [WARMUP_SIZE, (derivative.history, WARMUP_SIZE), derivative.history]
    eager_kernels = EAGER_KERNELS[derivative.terminal]
    kernels = dict(eager_kernels)
    for name, kernel in eager_kernels.items():
        if kernel is filter_with_matvec:  # A single BLAS call, so there is nothing to fuse.
            continue
        compiled_kernel = torch.compile(kernel, dynamic=True)
        compiled_kernel(*(torch.ones(shape, device=DEVICE) for shape in warmup_shapes))
        kernels[f"compiled {name}"] = compiled_kernel
    return kernels


class TorchDerivativeBaseline(TorchBaseline):
    """A stateful derivative chained with a base optimizer.

    All `transform_fns` share one state, so calling any of them advances it by one step.

    Attributes:
        buffers: For each leaf, its terminal, or a ring buffer of its past gradients.
    """

    def __init__(self, derivative, base_name, params, grads):
        self.derivative = derivative
        self.step_count = 0
        super().__init__(f"f{base_name}", params, grads, "float32", NU, LEARNING_RATE)
        flat_params = [param for _, param in self.flat_grads_and_params]
        if derivative.terminal:
            self.buffers = [param.clone() for param in flat_params]
        else:
            self.buffers = [
                param.new_zeros(derivative.history, len(param)) for param in flat_params
            ]

    def _get_kernels(self):
        return compile_derivative_kernels(self.derivative)

    def _transform_grads(self, kernel):
        leaves = zip(self.flat_grads_and_params, self.buffers, strict=True)
        if history := self.derivative.history:
            write_index = self.step_count % history
            coefficients = torch.tensor(compute_filter_coefficients(history), device=DEVICE)
            # Align the coefficient for lag 0 with `write_index`.
            coefficients = coefficients.flip(0).roll(write_index + 1)
            for (grad, _), grad_history in leaves:
                grad_history[write_index] = grad
                kernel(grad, grad_history, coefficients)
        # terminal="previous" leaves the gradient of the first step unscaled.
        elif self.step_count > 0 or self.derivative.terminal == "initial":
            for (grad, param), terminal in leaves:
                kernel(grad, param, terminal)
        self.step_count += 1

    def run_steps(self, kernel_name, step_count):
        """Runs `step_count` steps with the kernel `kernel_name`, and returns the parameters."""
        for _ in range(step_count):
            self.reset_grads()
            self.transform_fns[kernel_name]()
            self.run_optimizer_step()
        return self.export_params()
