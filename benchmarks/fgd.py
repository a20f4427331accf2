"""The published results of Fragmentation Gradient Descent.

From "Beware of Fragmentation" (USENIX ATC'23) and its artifact,
hkust-adsl/kubernetes-scheduler-simulator: the percentage of GPUs allocated, as the mean of ten
shuffles of each `openb` trace.
"""

DEMANDS = (100, 130)
PUBLISHED = {
    "default": (95.23, 95.39),
    "cpu050": (95.00, 95.21),
    "cpu100": (95.21, 95.35),
    "cpu200": (94.82, 95.04),
    "cpu250": (93.20, 93.41),
    "gpushare40": (93.96, 94.15),
    "gpushare60": (91.26, 91.40),
    "gpushare80": (89.08, 89.30),
    "gpushare100": (86.64, 86.90),
    "gpuspec10": (94.66, 94.95),
    "gpuspec20": (94.66, 94.84),
    "gpuspec25": (93.91, 94.74),
    "gpuspec33": (87.84, 94.55),
    "multigpu20": (95.53, 95.65),
    "multigpu30": (96.36, 96.46),
    "multigpu40": (96.91, 96.99),
    "multigpu50": (97.09, 97.18),
}
