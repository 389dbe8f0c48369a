"""ReLU networks so small that an exact solver gives their worst case."""

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

from seawall.threats.linf import Linf


def tiny_network(seed, width=10):
    torch.manual_seed(seed)
    layers = [nn.Linear(6, width), nn.Linear(width, width), nn.Linear(width, 2)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(nn.Flatten(), layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]), torch.rand(1, 1, 2, 3)


def exact_margin(model, image, eps):
    """The least of score 0 minus score 1. The variables are the pixels, each ReLU's output, and each one's sign."""
    *hidden, last = [
        (layer.weight.detach().double().numpy(), layer.bias.detach().double().numpy()) for layer in model[1::2]
    ]
    pixels, units, big = image.numel(), sum(len(bias) for _, bias in hidden), 40
    eye, constraints, start = np.eye(pixels + 2 * units), [], pixels
    before = eye[:pixels]
    for weight, bias in hidden:
        outputs, signs = eye[start : start + len(bias)], eye[start + units : start + units + len(bias)]
        constraints += [
            LinearConstraint(outputs - weight @ before, lb=bias),
            LinearConstraint(outputs - weight @ before + big * signs, ub=bias + big),
            LinearConstraint(outputs - big * signs, ub=0),
        ]
        before, start = outputs, start + len(bias)
    x = image.flatten().numpy()
    box = Bounds(
        np.r_[(x - eps).clip(0), np.zeros(2 * units)], np.r_[(x + eps).clip(max=1), [big] * units, [1] * units]
    )
    cost, whole = (last[0][0] - last[0][1]) @ before, np.r_[np.zeros(pixels + units), np.ones(units)]
    solved = milp(cost, constraints=constraints, bounds=box, integrality=whole, options={"mip_rel_gap": 1e-7})
    return solved.fun + last[1][0] - last[1][1]


def with_margin(seed, margin, eps=0.35):
    model, image = tiny_network(seed)
    model[-1].bias.data[0] += margin - exact_margin(model, image, eps)
    return model, image, Linf(eps)
