"""`targets`, `reject` and `classes`, against linear programs."""

import numpy as np
import pytest
import torch
from audit_helpers import forge, with_noise
from oracle import Case, Wrapped, linear_case
from scipy.optimize import linprog

import seawall
from seawall.auditing.question import Question

EPS = 0.02


def distance_to(case, image, answer, among):
    """The least Linf change after which `answer` beats every class of `among`."""
    weight, bias = (part.detach().double().numpy() for part in case.model[1].parameters())
    x, others = case.x[image].flatten().double().numpy(), [other for other in among if other != answer]
    ones, eye = np.ones((len(x), 1)), np.eye(len(x))
    slopes = weight[others] - weight[answer]
    rows = np.block([[slopes, np.zeros((len(others), 1))], [eye, -ones], [-eye, -ones]])
    limits = np.concatenate([bias[answer] - bias[others] - slopes @ x, np.zeros(2 * len(x))])
    return linprog([0] * len(x) + [1], rows, limits, bounds=[*((-one, 1 - one) for one in x), (0, 1)]).fun


def true_distances(case, errors, among=range(5)):
    """`errors(image)` gives the answers that count."""
    answers = torch.tensor(list(among))[case.model(case.x)[:, list(among)].argmax(1)]
    return torch.tensor(
        [
            min(distance_to(case, image, one, among) for one in errors(image)) if answer == label else 0.0
            for image, (answer, label) in enumerate(zip(answers, case.y, strict=True))
        ]
    )


def of_classes(*labels):
    case = linear_case(count=60)
    rows = torch.isin(case.y, torch.tensor(labels))
    return Case(case.model, case.x[rows], case.y[rows])


def questions():
    case = of_classes(0, 1, 2, 3)
    aims = (case.y + 1 + torch.arange(len(case.y)) % 4) % 5
    by_label = {0: [1, 2], 1: [4], 2: [0, 3], 3: [4]}
    few = of_classes(1, 3)
    return {
        "one target": (case, {"targets": 4}, lambda image: [4], range(5)),
        "by label": (case, {"targets": by_label}, lambda image: by_label[int(case.y[image])], range(5)),
        "by image": (case, {"targets": aims}, lambda image: [int(aims[image])], range(5)),
        "reject": (case, {"reject": 4}, lambda image: {0, 1, 2, 3} - {int(case.y[image])}, range(5)),
        "classes": (few, {"classes": [1, 3, 4]}, lambda image: {1, 3, 4} - {int(few.y[image])}, [1, 3, 4]),
    }


@pytest.mark.parametrize("name", questions())
def test_each_question_gets_the_linear_programs_answer(name, tmp_path):
    case, options, errors, among = questions()[name]
    truth = true_distances(case, errors, among)
    attacked, proved = case.audit(eps=EPS, **options), case.audit(eps=EPS, proofs=True, out=tmp_path, **options)
    assert (truth > EPS).sum() > case.robust(eps=EPS).sum()
    for result in attacked, proved:
        assert result.robust[truth > EPS].all()
        assert not result.robust[truth < 0.99 * EPS].any()
        assert result.reliable
    assert case.robust(eps=EPS).sum() < proved.certified.sum()
    assert not proved.certified[truth <= EPS].any()
    stored = seawall.load_audit(tmp_path, (case.x, case.y))
    assert stored.question == attacked.question != Question()
    assert seawall.verify(stored, case.model, progress=False).problems == []
    found = case.distances(proofs=True, **options)
    assert (found.distance >= truth - 1e-6).all()
    assert (found.distance <= 1.03 * truth + 1e-4).all()
    assert (found.certified_radius <= truth).all()


def test_an_image_with_no_target_but_its_label_is_counted_apart(case):
    result = case.audit(targets=2, n=50)
    assert (result.images, result.left_out) == (50, int((case.y == 2).sum()))
    assert (result.adversarial_predictions[result.broken] == 2).all()
    assert case.audit(targets={0: 1}).left_out == int((case.y != 0).sum())
    aims = case.y.clone().index_fill_(0, torch.arange(0, 100, 2), 3)
    sampled = case.audit(targets=aims, n=20, eps=0.2)
    assert (sampled.question.image_targets, sampled.robust_accuracy) == ([3] * 20, 0)


def test_a_model_that_always_rejects_is_not_robust(tmp_path):
    case = of_classes(0, 1, 2, 3)
    result = case.audit(Wrapped(case.model, after=lambda s: s + torch.tensor([0, 0, 0, 0, 99])), reject=4, out=tmp_path)
    assert (result.rejected, result.robust_accuracy, result.summary()["rejected"]) == (1, 0, 1)
    assert "100.0% of the unchanged images" in (tmp_path / "report.html").read_text()


def test_a_randomised_model_may_reject_too():
    case = of_classes(0, 1, 2, 3)
    noisy = Wrapped(case.model, after=lambda scores: with_noise(scores + torch.tensor([0, 0, 0, 0, 1])))
    plain, asked = (case.audit(noisy, eps=EPS, effort="quick", **options) for options in ({}, {"reject": 4}))
    assert plain.robust_accuracy + 0.05 < asked.robust_accuracy < asked.clean_accuracy
    assert seawall.verify(asked, noisy, progress=False).problems == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"targets": 7}, "out of range"),
        ({"targets": "cat"}, "Unknown class"),
        ({"targets": 1.5}, "index or a name"),
        ({"targets": [1, 2]}, "could be one for each image"),
        ({"targets": torch.tensor([1, 2])}, "each of the 100 images"),
        ({"targets": {}}, "No image has"),
        ({"targets": 4, "reject": 4}, "cannot be a target"),
        ({"classes": [0, 1]}, "not in classes"),
        ({"reject": 4, "protocol": "autoattack"}, "default protocol"),
    ],
)
def test_a_question_that_makes_no_sense_is_refused(options, words, case):
    with pytest.raises(seawall.InputError, match=words):
        case.audit(**options)


def test_another_question_is_never_paired_resumed_or_passed_off(case, tmp_path):
    plain, asked = case.audit(), case.audit(reject=4, out=tmp_path / "audit")
    with pytest.raises(seawall.InputError, match="different questions"):
        seawall.compare([plain, asked])
    with pytest.raises(seawall.InputError, match="differs in: reject"):
        case.audit(reject=3, out=tmp_path / "audit")
    with pytest.raises(AssertionError):  # the forged folder has contradictions
        forge(asked, tmp_path / "forged", question=Question())


def test_the_flags_take_names_and_numbers(cli, cnn_run, tmp_path):
    line = "audit", cnn_run, "--data", "sample", "--eps", 0.1, "--n", 10, "--effort", "quick", "--no-proofs"
    printed = cli(*line, "--targets", "Shirt=Coat,Pullover", "--targets", "5=7", "--reject", "Bag", "--out", tmp_path)[
        1
    ]
    assert seawall.load_audit(tmp_path).question == Question(reject=8, targets={5: [7], 6: [2, 4]})
    assert '"Sandal" taken for "Sneaker"' in printed
