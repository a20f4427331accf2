"""GPUs of other vendors than NVIDIA.

Each has a resource of its own, which the kubelet counts, so no pod can get another vendor's card.
The core therefore takes them as it takes static MIG slices: as resources that have a price.
"""

import re

from headrace_schemas.devices import WHOLE_CARD_MILLI

_INTEL = ("gpu.intel.com/i915", "gpu.intel.com/xe")
# Koordinator's counts hundredths of the cards that a vendor's resource counts too.
_NOT_OTHER_GPUS = ("nvidia.com/gpu", "koordinator.sh/gpu")

# With its `mixed` naming strategy, AMD's plugin names a partition by its GPU's modes.
_AMD_PARTITIONS = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_AMD_PARTITION = re.compile(rf"amd\.com/({'|'.join(_AMD_PARTITIONS)})_nps[0-9]")


def is_other_gpu(resource: str) -> bool:
    if resource.endswith("/gpu"):
        return resource not in _NOT_OTHER_GPUS
    return resource in _INTEL or bool(_AMD_PARTITION.fullmatch(resource))


def price_milli(resource: str) -> int:
    partition = _AMD_PARTITION.fullmatch(resource)
    return WHOLE_CARD_MILLI // (_AMD_PARTITIONS[partition[1]] if partition else 1)
