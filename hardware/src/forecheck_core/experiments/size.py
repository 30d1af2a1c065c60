"""Area and critical paths."""

import re
from pathlib import Path

from forecheck_core.experiments.lab import DEFAULT, MACHINES, silicon
from forecheck_core.experiments.page import Claim, Section, table
from forecheck_core.gates import cells
from forecheck_core.gates.timing import CriticalPath
from forecheck_core.logic.design import Design
from forecheck_core.logic.governor import least_ratio

_PARTS = {
    "Fast core": "core/",
    "Commit queue": "queue/",
    "One lane": "checker/lane0/",
    "All lanes": "checker/lane",
    "Link check": "checker/links/",
}
_LARGEST = 2.3


def area_and_paths(folder: Path) -> Section:
    chips = {name: silicon(setup.design) for name, setup in MACHINES.items()}
    default, practical = chips.values()
    core, single = default.area("core/"), silicon(Design(1))
    parts = {name: [chip.area(prefix) for chip in chips.values()] for name, prefix in _PARTS.items()}
    parts |= {
        "Trusted registers, the batch, retirement, executing alone, and any shared units and crossbars": [
            chip.areas["checker/"] for chip in chips.values()
        ],
        "The governor, and the core's way to any banks": [
            chip.area("governor/") + chip.areas.get("", 0) for chip in chips.values()
        ],
        "All": [chip.area() for chip in chips.values()],
    }
    paths = {f"{name}, fast": chip.fast for name, chip in chips.items()}
    paths |= {f"{name}, slow": chip.slow for name, chip in chips.items()} | {"One whole lane, slow": single.slow}
    bounds = [(least_ratio(setup.design), chips[name].least_ratio) for name, setup in MACHINES.items()]
    return Section(
        "Area and critical paths",
        [
            f"""Yosys and ABC map the exported design to a generic CMOS library, whose
            [model](design.md#gates-delay-and-energy) is not that of any process. Area is in two-input NAND gates, and
            leaves out memory's arrays. Delay is in FO4, the delay of an inverter that drives four others, and a memory
            access is taken as {cells.MEMORY_ACCESS:.0f}. One checker as a machine of its own takes
            {single.lone_checker:,} gates.""",
            table(
                ["Part", "Default", "Times the core", "Practical", "Times the core"],
                [
                    [name, *(text for area in areas for text in (f"{area:,}", f"{area / core:.2f}"))]
                    for name, areas in parts.items()
                ],
            ),
            table(
                ["Clock", "Critical path, FO4", "Gates on it", "Memory accesses", "From", "To"],
                [
                    [name, f"{path.delay:.0f}", path.gates, path.memory_accesses, *_ends(path)]
                    for name, path in paths.items()
                ],
            ),
            f"""So at the safe clock the default machine permits any **R from {default.least_ratio:.1f}** up, and the
            practical one **from {practical.least_ratio:.2f}**. Each module is mapped alone and the longest path may be
            one that is never used, so a tuned design would allow less. At 10 GHz the fast path would need an FO4 of
            {100 / default.fast.delay:.1f} ps, and at R = {DEFAULT.ratio} the default machine's slow one
            {100 * DEFAULT.ratio / default.slow.delay:.1f} ps.
            The simulation says nothing of whether either can be made.""",
        ],
        [
            Claim(
                f"The practical machine takes at most {_LARGEST} times the core's area",
                f"{practical.area() / core:.2f}, where the default one takes {default.area() / core:.2f}",
                practical.area() / core <= _LARGEST,
            ),
            Claim(
                "The governor's floor leaves the checkers their time",
                ", and ".join(f"{bound} fast cycles where {needed:.3f} are needed" for bound, needed in bounds),
                all(bound >= needed for bound, needed in bounds),
            ),
        ],
    )


def _ends(path: CriticalPath) -> list[str]:
    """Without the bit, and without a name that the tools made up."""
    return [f"`{re.sub(r'[./]?[$[].*', '', end)}`" for end in (path.start, path.end)]
