"""The kernel families. Each module answers for its own: what it supports, its tiles, source and cost."""

from functools import lru_cache

from falchion.codegen.families.simt import Simt
from falchion.codegen.families.sm70 import Sm70, Sm75
from falchion.codegen.families.sm80 import Sm80
from falchion.codegen.families.sm90 import Sm90
from falchion.codegen.kernel import Kernel
from falchion.core.config import Config
from falchion.core.target import Target
from falchion.lowering.traits import Traits

__all__ = ["FAMILIES", "Simt", "Sm90", "families_for", "kernel_for"]

# From the fastest. `core.config.FAMILY_NAMES` has the same names.
FAMILIES: dict[str, type[Kernel]] = {kind.family: kind for kind in (Sm90, Sm80, Sm75, Sm70, Simt)}


def families_for(capability: int) -> list[str]:
    """Those to try if a config names none."""
    return [name for name, kind in FAMILIES.items() if capability < kind.replaced_from]


@lru_cache(maxsize=4096)
def kernel_for(traits: Traits, config: Config, target: Target) -> Kernel:
    assert config.family
    return FAMILIES[config.family](traits, config, target)
