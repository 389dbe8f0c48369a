"""A recipe: what to train and how, as a function of the task."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from seawall.data.augment import Augmentation
from seawall.runtime.errors import InputError
from seawall.threats.catalogue import make_threat
from seawall.threats.threat import Threat
from seawall.training.architecture import Architecture, SingleNetwork
from seawall.training.networks import NetworkFunction
from seawall.training.objectives import ForProofs, Objective
from seawall.training.optimiser import Schedule
from seawall.training.phase import Phase
from seawall.training.settings import threat_of

# The ECOC paper's Linf bounds, and the usual one for MNIST.
USUAL_EPS = {"fashion-mnist": 0.06, "sample": 0.06, "mnist": 0.3, "cifar10": 0.031, "cifar100": 0.031}
# From here on, training attacks need more, smaller steps, or the model learns to fool them.
WIDE_EPS = 0.2


@dataclass(frozen=True)
class Task:
    """What a recipe's function is told of the run.

    Attributes:
        data: The name of a named data set, or "" for a user's own images.
        colour: Whether the images have more than one channel.
        classes: The number of classes.
        images: The number of training images.
        paper: Whether the published settings were asked for.
        eps: The eps that was asked for, if any.
        norm: The norm that was asked for.
        backbone: Whether the run starts from a trained model.
        symmetric: Whether these are colour images whose classes look the same in a mirror, as in most photos.
    """

    data: str = "fashion-mnist"
    colour: bool = False
    classes: int = 10
    images: int = 58_800
    paper: bool = False
    eps: float | None = None
    norm: str = "linf"
    backbone: bool = False
    symmetric: bool = False

    def threat(self) -> Threat:
        """The threat to train against: the one that was asked for, or else the named data set's usual one."""
        if self.eps is None and self.norm != "linf":
            raise InputError("The default eps is an Linf bound. Give an eps with any other norm.")
        return make_threat(self.norm, USUAL_EPS.get(self.data, 0.0) if self.eps is None else self.eps)

    def epochs(self, of_full_set: float) -> float:
        """The number of epochs for this set. A smaller set gets more, up to 30.

        Args:
            of_full_set: The number that suits about 60,000 images.
        """
        return round(max(of_full_set, min(of_full_set * 58_800 / self.images, 30)), 3)

    def augmentation(self) -> Augmentation:
        """Small shifts of colour images. A mirror changes a digit or a letter, so only symmetric sets get one."""
        mirror = self.symmetric or (self.paper and self.data != "mnist")
        return Augmentation(flip=mirror, shift=2 if self.colour else 0)


NAMED_TASKS = {
    "fashion-mnist": Task(),
    "mnist": Task("mnist"),
    "cifar10": Task("cifar10", colour=True, images=49_000, symmetric=True),
    "cifar100": Task("cifar100", colour=True, classes=100, images=49_000, symmetric=True),
    "sample": Task("sample", images=5_880),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides how a model is trained. `seawall.train` takes a function from a `Task` to one.

    Attributes:
        network: One of seawall's own, such as `cnn` or `resnet`; `torchvision:NAME`; `timm:NAME`; or a function
            `(shape, outputs)` that returns a module. It also gets `width` if it has a parameter of that name.
        width: Scales the number of filters.
        standardise: Normalise the pixels by the data's mean and standard deviation, and give `table5`, `cnn` and
            `resnet` He initialisation.
        architecture: How the model is put together from networks. By default, it is one network.
        objective: What training minimises.
        eps_warmup: The share of the run over which eps grows from 0, where the objective has a threat.
        schedule: The optimiser's settings.
        augmentation: The random changes to each batch. By default, there are none.
    """

    network: str | NetworkFunction = "cnn"
    width: float = 1.0
    standardise: bool = True
    architecture: Architecture = field(default_factory=SingleNetwork)
    objective: Objective
    eps_warmup: float = 0.2
    schedule: Schedule
    augmentation: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        kinds = {"architecture": Architecture, "objective": Objective, "schedule": Schedule}
        for name, kind in kinds.items():
            if not isinstance(part := getattr(self, name), kind):
                raise InputError(f"A recipe's {name} must be an instance of pieces.{kind.__name__}, not {part!r}.")
            fields = {field.name for field in dataclasses.fields(part)} if dataclasses.is_dataclass(part) else set()
            if vars(part) and not fields:
                raise InputError(f"Make {type(part).__name__} a dataclass, so that a run can store its settings.")
        if not 0 <= self.eps_warmup <= 1:
            raise InputError("eps_warmup must lie in [0, 1].")
        if (threat := threat_of(self.objective)) and not threat.eps:
            raise InputError("This recipe trains on adversarial examples. Give their eps, such as 8/255.")


RecipeFunction = Callable[[Task], Recipe]


def phases_of(recipe: Recipe, classes: int, backbone_classes: int | None) -> list[Phase]:
    threat = threat_of(recipe.objective)
    plain = Phase(recipe.objective, recipe.schedule, recipe.augmentation, threat, recipe.eps_warmup if threat else 0.0)
    plain = replace(plain, precise=isinstance(recipe.objective, ForProofs))
    return recipe.architecture.phases(plain, classes, backbone_classes)


def adapted(recipe: Recipe, task: Task) -> Recipe:
    """A schedule that was tuned for new networks on a large set, made to suit a backbone or a small set."""
    schedule, augmentation = recipe.schedule, recipe.augmentation
    if task.backbone:
        # Trained weights need gentler steps than new ones, and such networks are large.
        batch_size = 32 if recipe.architecture.tunes_backbone else schedule.batch_size
        schedule = replace(schedule, lr=3e-4, muon_lr=0, batch_size=batch_size)
        if recipe.architecture.tunes_backbone and threat_of(recipe.objective):
            # Robust features are other features, so the weights must move far.
            schedule = replace(schedule, lr=0.01, muon_lr=0.012, relative_rates=True)
        augmentation = replace(augmentation, noise=0)
    # A small set would give too few steps in large batches.
    schedule = replace(schedule, batch_size=min(schedule.batch_size, max(32, task.images // 40)))
    return replace(recipe, schedule=schedule, augmentation=augmentation)
