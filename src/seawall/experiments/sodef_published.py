"""Accuracies in percent, as Kang, Song, Ding and Tay (2021) report them."""

Row = tuple[float | None, ...]

# Clean, FGSM and PGD. The first two are from the main paper, and the third is the supplement's Table 2.
HEADS: dict[str, dict[str, Row]] = {
    "mnist": {
        "no ODE": (99.45, 10.03, 0.31),
        "ODE": (99.42, 29.6, 1.56),
        "TisODE": (99.43, 36.70, 1.82),
        "SODEF": (99.44, 63.36, 45.25),
    },
    "cifar10": {
        "no ODE": (95.2, 47.31, 3.09),
        "ODE": (94.9, 45.23, 3.21),
        "TisODE": (95.1, 43.28, 3.80),
        "SODEF": (95.0, 68.05, 55.59),
    },
    "cifar100": {
        "no ODE": (88.3, 25.32, 2.39),
        "ODE": (88.1, 29.50, 3.36),
        "TisODE": (88.14, 31.90, 6.82),
        "SODEF": (88.0, 37.67, 22.35),
    },
}
# For each integration time: clean, APGD-CE, APGD-T, FAB-T, Square, and all four.
TABLE_1: dict[int, Row] = {
    1: (95.10, 3.52, 8.20, 26.95, 73.95, 0.10),
    3: (94.95, 8.20, 8.94, 93.93, 76.95, 2.73),
    5: (95.05, 8.59, 9.49, 95.05, 80.30, 3.34),
    6: (95.00, 12.59, 11.58, 95.00, 80.62, 4.52),
    7: (94.92, 73.05, 71.06, 94.92, 81.30, 24.22),
    8: (95.10, 92.41, 92.19, 95.10, 80.86, 80.16),
    9: (95.11, 92.58, 91.88, 95.11, 83.59, 81.25),
    10: (95.02, 92.67, 91.80, 95.02, 85.55, 82.81),
}
TABLE_3: dict[str, Row] = {
    "no ODE": (88.0, 25.32, 2.39),
    "SODEF": (87.1, 33.65, 17.32),
    "SODEF, fine-tuned": (88.0, 37.67, 22.35),
}
TABLE_5: dict[str, Row] = {
    "linear SODEF": (91.5, None, 29.2),
    "Net1": (91.1, None, 24.7),
    "Net2": (91.3, None, 5.6),
    "Net3": (91.9, None, 18.8),
}
# For each source of the examples: the accuracy of linear SODEF, NetA and NetB.
TABLE_7: dict[str, Row] = {
    "no attack": (91.5, 93.6, 91.5),
    "linear SODEF": (29.2, None, None),
    "NetA": (43.9, 2.6, None),
    "NetB": (51.3, None, 20.5),
}
TABLE_8: dict[str, Row] = {
    "dopri5": (95.00, 68.05, None),
    "adaptive_heun": (95.12, 69.95, None),
    "euler": (95.20, 70.22, None),
    "midpoint": (95.10, 70.86, None),
    "rk4": (95.07, 69.50, None),
}
