"""The ODE heads' recipes. Each gives the best schedule that we know or, where `paper` is set, the published one."""

from dataclasses import replace

from seawall.defences.adversarial.recipes import pgd_at
from seawall.defences.sodef.architecture import HeadOnBackbone
from seawall.runtime.errors import InputError
from seawall.training.objectives import CrossEntropy
from seawall.training.optimiser import CONSTANT, Schedule
from seawall.training.recipe import Recipe, Task
from seawall.training.registry import Defence


def _recipe(task: Task, head: HeadOnBackbone) -> Recipe:
    """With an eps, the backbone gets PGD training."""
    if task.backbone and task.eps:
        raise InputError("A head learns from clean images, so with a backbone it takes no eps. Give a robust backbone.")
    head = replace(head, dimension=max(head.dimension, task.classes))
    if task.paper:
        return _published(task, head)
    if task.eps:
        return replace(pgd_at(task), architecture=head)
    return Recipe(
        network="resnet" if task.colour else "cnn",
        architecture=head,
        objective=CrossEntropy(),
        schedule=Schedule(task.epochs(10 if task.colour else 6), 128, 3e-3, muon_lr=0.02, weight_decay=0.05, checks=2),
        augmentation=task.augmentation(),
    )


def _published(task: Task, head: HeadOnBackbone) -> Recipe:
    if head.regulariser == "released":
        head = replace(head, field="two-layer", regulariser="equation7", penalties=(1, 0.05, 0.05))
    solver = "euler" if head.regulariser == "steady-state" else "dopri5"
    return Recipe(
        network="torchvision:resnet18",
        architecture=replace(
            head, solver=solver, finetune=True, backbone_share=0, projection_share=0.2, field_share=0.8
        ),
        objective=CrossEntropy(),
        schedule=Schedule(150, 128, 1e-3, curve=CONSTANT, checks=20),
        augmentation=task.augmentation(),
    )


def odenet(task: Task) -> Recipe:
    """A backbone with a plain neural ODE head."""
    return _recipe(task, HeadOnBackbone("timed", output="trainable", time=1, regulariser="none", head_lr=3e-3))


def tisode(task: Task) -> Recipe:
    """A backbone with a time-invariant ODE head that is pushed towards a steady state."""
    return _recipe(task, HeadOnBackbone(output="trainable", time=1, regulariser="steady-state", head_lr=3e-3))


def sodef(task: Task) -> Recipe:
    """A backbone with SODEF's Lyapunov-stable ODE head."""
    return _recipe(task, HeadOnBackbone("attractor"))


DEFENCE = Defence(recipes=[odenet, tisode, sodef], architectures=[HeadOnBackbone])
