"""Stand-ins for the kernels that transformers fetches from the hub when it loads a model on a GPU.

The real `kernels` library chooses and installs them. Each is one launch forward and one backward, refuses tensors on
the host, and lives in a module with a real kernel's kind of name.
"""

import sys
import types

import kernels
import torch
import torch.nn.functional as F

from . import simcuda

MODULE = "_liger_kernels_cuda_1a2b.layers"


class OneLaunch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, name, function, *tensors):
        if not tensors[0].is_cuda:
            raise NotImplementedError(f"Could not run {name} with arguments from the 'CPU' backend.")
        ctx.name, ctx.function = name, function
        ctx.save_for_backward(*tensors)
        with simcuda.one_kernel(name):
            return function(*tensors)

    @staticmethod
    def backward(ctx, gradient):
        tensors = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with simcuda.one_kernel(f"{ctx.name} backward"), torch.enable_grad():
            return None, None, *torch.autograd.grad(ctx.function(*tensors), tensors, gradient)


def _norm(self, hidden_states):
    def function(x, weight):
        wide = x.float()
        return weight * (wide * (wide.square().mean(-1, True) + self.variance_epsilon).rsqrt()).to(x.dtype)

    return OneLaunch.apply("hub norm", function, hidden_states, self.weight)


def _silu(self, input):
    return OneLaunch.apply("hub activation", F.silu, input)


def _gelu_tanh(self, input):
    return OneLaunch.apply("hub activation", lambda x: F.gelu(x, approximate="tanh"), input)


def _rotary(self, q, k, cos, sin, unsqueeze_dim=1):
    def function(x):
        first, second = x.chunk(2, -1)
        repeats = x.shape[-1] // cos.shape[-1]  # some models give each angle once
        wide_cos, wide_sin = (each.unsqueeze(unsqueeze_dim).tile(repeats) for each in (cos, sin))
        return x * wide_cos + torch.cat([-second, first], -1) * wide_sin

    return OneLaunch.apply("hub rotary", function, q), OneLaunch.apply("hub rotary", function, k)


def layer(name, forward, module=MODULE):
    """A kernel's class, whose forward was defined in `module` as far as anyone can tell."""
    home = sys.modules.setdefault(module, types.ModuleType(module))
    vars(home).update({key: value for key, value in forward.__globals__.items() if not key.startswith("__")})
    moved = types.FunctionType(forward.__code__, vars(home), "forward", forward.__defaults__)
    return type(name, (torch.nn.Module,), {"forward": moved, "__module__": module})


FORWARDS = {"LigerRMSNorm": _norm, "Silu": _silu, "GeluTanh": _gelu_tanh, "apply_rotary_transformers": _rotary}


def load(repository):
    """Takes the place of `LayerRepository.load`, which downloads."""
    if repository.layer_name not in FORWARDS:
        raise FileNotFoundError(f"{repository} has no build for this card")
    return layer(repository.layer_name, FORWARDS[repository.layer_name])


def register():
    kernels.LayerRepository.load = load
