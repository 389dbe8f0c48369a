"""ECOC's recipes. Each gives the best schedule that we know or, where `paper` is set, the published one."""

from dataclasses import replace

from seawall.defences.adversarial.recipes import ADVERSARIAL_LR, ADVERSARIAL_MUON_LR
from seawall.defences.baselines.recipes import published_schedule
from seawall.defences.certified.recipes import certified
from seawall.defences.ecoc.architecture import OutputCode
from seawall.defences.ecoc.objectives import Hinge, IndAdvT, RegAdvT, WorstCaseBits
from seawall.training.objectives import Adversary, Objective
from seawall.training.optimiser import Schedule
from seawall.training.recipe import WIDE_EPS, Recipe, Task
from seawall.training.registry import Defence

DROP_AT_END = (0.0, 1.0), (0.9, 1.0), (0.9, 0.1), (1.0, 0.1)
ADVERSARIAL_SCHEDULE = Schedule(12, 128, ADVERSARIAL_LR, ADVERSARIAL_MUON_LR, weight_decay=0.03, checks=5)


def _bits(task: Task) -> int:
    return 16 if task.classes <= 16 else 32 if task.classes <= 128 else 64


def _recipe(task: Task, objective: Objective, schedule: Schedule, network: str = "cnn", noise: float = 0.0) -> Recipe:
    bits = _bits(task)
    if task.paper:
        return Recipe(
            network="table5",
            standardise=False,
            architecture=OutputCode(bits, code="random"),
            objective=objective,
            schedule=published_schedule(1000, 1e-4, DROP_AT_END) if task.colour else published_schedule(60, 1e-5),
            augmentation=task.augmentation(),
        )
    return Recipe(
        network=network,
        width=0.5 if network == "cnn" else 1.0,
        architecture=OutputCode(bits),
        objective=objective,
        schedule=schedule,
        augmentation=replace(task.augmentation(), noise=noise),
    )


def ecoc(task: Task) -> Recipe:
    """ECOC(16,1), with no adversarial examples."""
    schedule = Schedule(task.epochs(6), 128, 3e-3, muon_lr=0.02, weight_decay=0.02)
    return _recipe(task, Hinge(), schedule, noise=0.1 if task.colour else 0.25)


def ecoc_quick(task: Task) -> Recipe:
    """The paper's full-width ECOC(16,1), at its accuracy on Fashion-MNIST in the least time."""
    schedule = Schedule(task.epochs(0.17), 48, 3e-3, muon_lr=0.02, momentum=0.75, checks=1)
    return _recipe(task, Hinge(), schedule, network="table5")


def _adversary(task: Task) -> Adversary:
    threat = task.threat()
    if task.paper:
        return Adversary(threat, steps=2, step_size=1 / 3)
    if threat.eps >= WIDE_EPS:
        return Adversary(threat, steps=5, step_size=0.36)
    return Adversary(threat, steps=1, step_size=1.25)


def _adversarial(task: Task, objective: Objective) -> Recipe:
    # A bit that meets a hard threat early settles on one answer for every image.
    warmup = 0.5 if task.colour or task.threat().eps >= WIDE_EPS else 0.1
    schedule = replace(ADVERSARIAL_SCHEDULE, epochs=task.epochs(ADVERSARIAL_SCHEDULE.epochs))
    return replace(_recipe(task, objective, schedule), eps_warmup=0 if task.paper else warmup)


def ecoc_indadvt(task: Task) -> Recipe:
    """ECOC(16,1), each member trained on perturbations made against it alone."""
    # On colour photos, some bits would otherwise give one answer for every image.
    hard = task.colour and not task.paper
    objective = IndAdvT(_adversary(task), linear_attack=not task.paper, stop_at_error=hard, balanced=hard)
    return _adversarial(task, objective)


def ecoc_regadvt(task: Task) -> Recipe:
    """ECOC(16,1), all members trained on perturbations made against the decoder."""
    return _adversarial(task, RegAdvT(_adversary(task)))


def ecoc_certified(task: Task) -> Recipe:
    """ECOC(16,1), each member trained so that the audit can prove its bit."""
    single = certified(task)
    return replace(
        single,
        network="strided-sparse-cnn",
        width=0.25,
        architecture=OutputCode(_bits(task)),
        objective=WorstCaseBits(task.threat()),
        schedule=replace(single.schedule, epochs=task.epochs(15), batch_size=256),
    )


DEFENCE = Defence(recipes=[ecoc, ecoc_quick, ecoc_indadvt, ecoc_regadvt, ecoc_certified], architectures=[OutputCode])
