"""Which split the name of a folder or a file stands for."""

import re
from collections.abc import Mapping

# "evaluation" is the test split of some sets, and the validation split of others.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation", "dev", "holdout"), "evaluation"),
}


def splits_named(name: str) -> list[str]:
    """By its words, in order, as in seg_train, "Train images", val2017, testSet or trainset."""
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    stems = (re.sub(r"(set|data|images)$", "", word) for word in words)
    return [SPLIT_WORDS[stem] for stem in stems if stem in SPLIT_WORDS]


def settle_evaluation[T](found: Mapping[str, T]) -> dict[str, T]:
    """An evaluation split serves as the test split, or else as the validation split, where that one is missing."""
    settled = {split: place for split, place in found.items() if split != "evaluation"}
    missing = [split for split in ("test", "validation") if split not in found]
    if "evaluation" in found and missing:
        settled[missing[0]] = found["evaluation"]
    return settled
