"""The recipes. Each gives the best schedule that we know or, where `paper` is set, the published one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from seawall.data.augment import Augmentation
from seawall.runtime.errors import InputError
from seawall.training.architecture import Architecture
from seawall.training.heads import Head
from seawall.training.optimiser import Schedule
from seawall.training.recipe import Method, Recipe

CONSTANT = (0.0, 1.0), (1.0, 1.0)
DROP_AT_END = (0.0, 1.0), (0.9, 1.0), (0.9, 0.1), (1.0, 0.1)
# The ECOC paper's Linf bounds, and the usual one for MNIST.
USUAL_EPS = {"fashion-mnist": 0.06, "sample": 0.06, "mnist": 0.3, "cifar10": 0.031, "cifar100": 0.031}
# From here on, training attacks need more, smaller steps, or the model learns to fool them.
WIDE_EPS = 0.2
# Adversarial training underfits, and gains from larger steps than plain training.
ADVERSARIAL_LR, ADVERSARIAL_MUON_LR = 0.015, 0.04


@dataclass(frozen=True)
class Task:
    """What a recipe may depend on."""

    data: str = "fashion-mnist"  # empty for a user's own images
    colour: bool = False  # the paper's CIFAR-10 settings, or else its Fashion-MNIST ones
    classes: int = 10
    images: int = 58_800
    paper: bool = False
    eps: float | None = None

    def published(self, paper: bool) -> "Task":
        return replace(self, paper=paper)

    def bound(self) -> float:
        return USUAL_EPS.get(self.data, 0.0) if self.eps is None else self.eps

    def epochs(self, of_full_set: float) -> float:
        """Schedules are tuned on about 60,000 images. A smaller set needs more epochs, up to a point."""
        return round(max(of_full_set, min(of_full_set * 58_800 / self.images, 30)), 3)

    def augmentation(self) -> Augmentation:
        # A mirror changes a digit or a letter, so it is used only on the sets where it is known to be safe.
        known = self.data in ("cifar10", "cifar100") or (self.paper and self.data != "mnist")
        return Augmentation(flip=known, shift=2 if self.colour else 0)


NAMED_TASKS = {
    "fashion-mnist": Task(),
    "mnist": Task("mnist"),
    "cifar10": Task("cifar10", colour=True, images=49_000),
    "cifar100": Task("cifar100", colour=True, classes=100, images=49_000),
    "sample": Task("sample", images=5_880),
}


def _published(epochs: float, lr: float, curve: tuple[tuple[float, float], ...] = CONSTANT) -> Schedule:
    return Schedule(epochs, 100, lr, curve=curve, shared_order=True, checks=20)


def simple(task: Task) -> Recipe:
    """One network of the ECOC paper's Table 5, with no defence."""
    if task.paper:
        schedule = _published(400, 1e-3) if task.colour else _published(15, 1e-4)
    else:
        schedule = Schedule(task.epochs(12 if task.colour else 3), 64, 3e-3, muon_lr=0.02, weight_decay=0.02)
    return Recipe(
        Architecture("single", standardise=not task.paper), Method("cross-entropy"), schedule, task.augmentation()
    )


def ensemble(task: Task) -> Recipe:
    """Six such networks, combined by soft voting."""
    recipe = simple(task)
    return replace(recipe, architecture=replace(recipe.architecture, kind="voting", members=6))


def _ecoc(task: Task, method: Method, schedule: Schedule, network: str = "cnn", noise: float = 0.0) -> Recipe:
    bits = 16 if task.classes <= 16 else 32 if task.classes <= 128 else 64
    if task.paper:
        schedule = _published(1000, 1e-4, DROP_AT_END) if task.colour else _published(60, 1e-5)
        architecture = Architecture("ecoc", bits=bits, code="random", standardise=False)
        return Recipe(architecture, method, schedule, task.augmentation())
    architecture = Architecture("ecoc", network, width=0.5 if network == "cnn" else 1.0, bits=bits)
    return Recipe(architecture, method, schedule, replace(task.augmentation(), noise=noise))


def ecoc(task: Task) -> Recipe:
    """ECOC(16,1), with no adversarial examples."""
    schedule = Schedule(task.epochs(6), 128, 3e-3, muon_lr=0.02, weight_decay=0.02)
    return _ecoc(task, Method("hinge"), schedule, noise=0.1 if task.colour else 0.25)


def ecoc_quick(task: Task) -> Recipe:
    """The paper's full-width ECOC(16,1), at its accuracy in the least time."""
    schedule = Schedule(task.epochs(0.17), 48, 3e-3, muon_lr=0.02, momentum=0.75, checks=1)
    return _ecoc(task, Method("hinge"), schedule, "table5")


def _ecoc_adversarial(task: Task, objective: str) -> Recipe:
    # A bit that meets a hard threat early settles on one answer for every image.
    warmup = 0.5 if task.colour or task.bound() >= WIDE_EPS else 0.1
    method = Method(objective, task.bound(), attack_steps=1, step_size=1.25, eps_warmup=warmup)
    if task.paper:
        method = Method(objective, task.bound(), attack_steps=2, step_size=1 / 3, eps_warmup=0, linear_attack=False)
    elif task.bound() >= WIDE_EPS:
        method = replace(method, attack_steps=5, step_size=0.36)
    return _ecoc(
        task, method, Schedule(task.epochs(12), 128, ADVERSARIAL_LR, ADVERSARIAL_MUON_LR, weight_decay=0.03, checks=5)
    )


def ecoc_indadvt(task: Task) -> Recipe:
    """ECOC(16,1), each member trained on perturbations made against it alone."""
    return _ecoc_adversarial(task, "indadvt")


def ecoc_regadvt(task: Task) -> Recipe:
    """ECOC(16,1), all members trained on perturbations made against the decoder."""
    return _ecoc_adversarial(task, "regadvt")


def _adversarial(task: Task, objective: str, epochs: float) -> Recipe:
    if task.paper:
        raise InputError("This recipe is a baseline that the ECOC paper lacks, so it has no --paper settings.")
    steps = 7 if task.bound() >= WIDE_EPS else 3
    method = Method(objective, task.bound(), attack_steps=steps, step_size=1.8 / steps)
    schedule = Schedule(task.epochs(epochs), 128, ADVERSARIAL_LR, ADVERSARIAL_MUON_LR, weight_decay=0.05, checks=8)
    return Recipe(Architecture("single", "resnet" if task.colour else "cnn"), method, schedule, task.augmentation())


def pgd_at(task: Task) -> Recipe:
    """One small network with PGD adversarial training."""
    return _adversarial(task, "pgd", epochs=8)


def trades(task: Task) -> Recipe:
    """One small network with TRADES."""
    return _adversarial(task, "trades", epochs=30)


def _ode(task: Task, head: Head) -> Recipe:
    """With an eps, the backbone gets PGD training."""
    head = replace(head, dimension=max(head.dimension, task.classes))
    if task.paper:
        if head.regulariser == "released":
            head = replace(head, field="two-layer", regulariser="equation7", penalties=(1, 0.05, 0.05))
        solver = "euler" if head.regulariser == "steady-state" else "dopri5"
        head = replace(head, solver=solver, finetune=True, backbone_share=0, projection_share=0.2, field_share=0.8)
        schedule = Schedule(150, 128, 1e-3, curve=CONSTANT, checks=20)
        return Recipe(
            Architecture("single", "torchvision:resnet18"), Method("cross-entropy"), schedule, task.augmentation(), head
        )
    if task.eps:
        return replace(pgd_at(task), head=head)
    schedule = Schedule(task.epochs(10 if task.colour else 6), 128, 3e-3, muon_lr=0.02, weight_decay=0.05, checks=2)
    architecture = Architecture("single", "resnet" if task.colour else "cnn")
    return Recipe(architecture, Method("cross-entropy"), schedule, task.augmentation(), head)


def odenet(task: Task) -> Recipe:
    """A backbone with a plain neural ODE head."""
    return _ode(task, Head("timed", output="trainable", time=1, regulariser="none", head_lr=3e-3))


def tisode(task: Task) -> Recipe:
    """A backbone with a time-invariant ODE head that is pushed towards a steady state."""
    return _ode(task, Head(output="trainable", time=1, regulariser="steady-state", head_lr=3e-3))


def sodef(task: Task) -> Recipe:
    """A backbone with SODEF's Lyapunov-stable ODE head."""
    return _ode(task, Head())


def for_few_images(recipe: Recipe, images: int) -> Recipe:
    """A small set would give too few steps in large batches."""
    batch_size = min(recipe.schedule.batch_size, max(32, images // 40))
    return replace(recipe, schedule=replace(recipe.schedule, batch_size=batch_size))


def for_backbone(recipe: Recipe) -> Recipe:
    """Trained weights need gentler steps than new ones, and such networks are large."""
    schedule = replace(
        recipe.schedule, lr=3e-4, muon_lr=0, batch_size=recipe.schedule.batch_size if recipe.head else 32
    )
    return replace(recipe, schedule=schedule, augmentation=replace(recipe.augmentation, noise=0))


RECIPES: dict[str, Callable[[Task], Recipe]] = {
    recipe.__name__.replace("_", "-"): recipe
    for recipe in (
        simple,
        ensemble,
        ecoc,
        ecoc_quick,
        ecoc_indadvt,
        ecoc_regadvt,
        odenet,
        tisode,
        sodef,
        pgd_at,
        trades,
    )
}


def describe(name: str) -> str:
    return RECIPES[name].__doc__ or ""
