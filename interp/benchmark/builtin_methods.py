"""The built-in methods and their tuning grids.

Each grid has the authors' value for LLaVA-1.5-7B and weaker ones, which smaller models need.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from interp.benchmark.grid import MethodGrid
from interp.core.tokens import Role
from interp.decoding.beam import Beam
from interp.decoding.dola import DoLa
from interp.decoding.opera import OPERA
from interp.decoding.recheck import Recheck
from interp.decoding.vcd import VCD
from interp.interventions.layers import DepthRange
from interp.interventions.newlines import SkipNewline
from interp.interventions.steer import SSL
from interp.mitigations.deco import DeCo
from interp.mitigations.devils import Devils
from interp.mitigations.first_logit_boosting import FirstLogitBoosting
from interp.mitigations.pai import PAI
from interp.mitigations.project_away import ProjectAway
from interp.mitigations.vhr import VHR
from interp.mitigations.vista import VISTA
from interp.mitigations.vti import VTI

DEFAULT_METHODS = (
    *("PAI", "Devils", "VISTA", "VTI", "DeCo", "VHR", "ProjectAway", "FirstLogitBoosting"),
    *("Recheck", "SkipNewline"),
)
DECODING_BASELINES = ("VCD", "DoLa", "OPERA", "Beam")
CONTROLLED_METHODS = ("VISTA", "VTI", "VHR", "ProjectAway", "SSL")
"""Those that have directions or units, and so a random control."""
_GROUPS = {"default": DEFAULT_METHODS, "decoding": DECODING_BASELINES}
_MIDDLE_LAYER = DepthRange(0.5, 0.501)


def build_builtin_grids(
    names: Iterable[str], ssl: SSL | None, get_vti: Callable[[], VTI], max_new_tokens: int
) -> dict[str, MethodGrid]:
    """Return the grid of each method or group in `names`, and SSL's if `ssl` is given.

    `get_vti` is called only when VTI's settings are built.

    Raises:
        TypeError: `ssl` is not an `SSL`.
        ValueError: A name is unknown.
    """
    vista = VISTA(normalize=True, roles=(Role.IMAGE, Role.PROMPT, Role.GENERATED))
    vista_settings = {
        **{f"{x}, normalized": vista.replace_strength(x) for x in (0.03, 0.06, 0.1, 0.17)},
        "0.17, as published": VISTA(),
    }
    grids = {
        "PAI": MethodGrid(PAI(), {"alpha": [0.2, 0.35, 0.5]}),
        "Devils": MethodGrid(Devils(), {"alpha": [0.15, 0.3, 0.5]}),
        "VISTA": MethodGrid(lambda strength: strength, {"strength": vista_settings}),
        "VTI": MethodGrid(
            lambda alpha: replace(get_vti(), alpha=alpha), {"alpha": [0.1, 0.4, 0.9]}
        ),
        "DeCo": MethodGrid(DeCo(), {"alpha": [0.2, 0.4, 0.6]}),
        "VHR": MethodGrid(VHR(), {"alpha": [1.2, 1.5, 2]}),
        "ProjectAway": MethodGrid(
            ProjectAway(description_tokens=max_new_tokens),
            {"alpha": [0.5, 1.5], "threshold": [0.01, 0.1]},
        ),
        "FirstLogitBoosting": MethodGrid(FirstLogitBoosting(), {"gamma": [0.1, 0.2, 0.3]}),
        "Recheck": MethodGrid(Recheck(), {"threshold": [0.5, 1.5, 2.5]}),
        "SkipNewline": MethodGrid(SkipNewline(), {"penalty": {2: 2, "infinite": math.inf}}),
        "VCD": MethodGrid(VCD(), {"alpha": [0.5, 1]}),
        "DoLa": MethodGrid(DoLa(), {"layers": ["low", "high"]}),
        "OPERA": MethodGrid(OPERA()),
        "Beam": MethodGrid(Beam()),
    }
    if ssl is not None:
        if not isinstance(ssl, SSL):
            raise TypeError(f"ssl must be an interp.SSL, got {ssl!r:.80}.")
        layers = {"as given": ssl.layer, "at half depth": _MIDDLE_LAYER}
        grids["SSL"] = MethodGrid(ssl, {"layer": layers, "gamma": [0.1, 0.2, 0.6]})
    choices = {name.lower(): (name,) for name in grids} | _GROUPS
    selected_names: list[str] = []
    for name in [*names, *(["SSL"] if ssl else [])]:
        if (key := re.sub(r"[-_ ]", "", str(name).lower())) not in choices:
            raise ValueError(
                f"methods has {name!r:.80}. Choose from: {', '.join([*_GROUPS, *grids])}. SSL "
                "needs ssl= (--ssl or --sae), and other methods custom_methods= (--add)."
            )
        selected_names += choices[key]
    return {name: grids[name] for name in selected_names}
