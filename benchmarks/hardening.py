"""`trades` on a pretrained network and a few images, with default settings, against the same recipe from nothing."""

import argparse
import time
from pathlib import Path

from measuring import machine

import seawall
from seawall.cli.options import settings
from seawall.data.sources import load_test, load_training
from seawall.experiments.workspace import slug


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="+", help="as for seawall train, or 'none'")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--eps", default="4/255")
    parser.add_argument("--images", type=int, default=1000, help="how many to train on")
    parser.add_argument("--audited", type=int, default=1000, help="how many to audit")
    parser.add_argument("--validation", action="store_true", help="audit validation images, to tune on")
    parser.add_argument("--set", action="append", default=[], help="key=value, as for seawall train")
    parser.add_argument("--work", type=Path, help="keep the runs here, to audit them again. Only a new one is timed")
    options = parser.parse_args()

    training, validation = load_training(options.data)
    few = training.sample(options.images, seed=0).batch()
    audited = (validation if options.validation else load_test(options.data)).sample(options.audited, seed=0).batch()
    print(machine())
    for name in options.backbones:
        started, backbone = time.process_time(), None if name == "none" else name
        out = options.work and options.work / slug(name)
        model = seawall.train("trades", few, out, eps=options.eps, backbone=backbone, settings=settings(options.set))
        minutes = (time.process_time() - started) / 60
        result = seawall.audit(model, audited, options.eps, effort="quick" if options.validation else "standard")
        figures = f"clean {result.clean_accuracy:.1%}, robust {result.robust_accuracy:.1%}, reliable: {result.reliable}"
        print(f"{name}: {minutes:.1f} minutes of processor time, {figures}", flush=True)


if __name__ == "__main__":
    main()
