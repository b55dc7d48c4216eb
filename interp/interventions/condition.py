"""A list of interventions, validated against a model and resolved to hook sites."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from interp.backbones.base import Backbone
from interp.core.hook_sites import HookSite, get_site_name, has_layers, is_decoder_site
from interp.core.tokens import Role, normalize_roles
from interp.interventions.activation import BaseEdit
from interp.interventions.attention import AttentionEdit
from interp.interventions.base import Hook, Intervention, Interventions, normalize_interventions
from interp.interventions.calibrated import CalibratedIntervention
from interp.interventions.layers import resolve_layers
from interp.interventions.logits import LogitEdit
from interp.interventions.rescore import Rescore
from interp.interventions.token_selector import TokenSelector, normalize_selector
from interp.utils.validation import validate_integer

MAX_KEY_SELECTORS = 31
"""Each distinct `keys` of a condition takes one bit of an int32 flag."""


class SiteEdit(NamedTuple):
    """One edit at one site."""

    site: HookSite
    order: int
    """Its index among the condition's edits at that site."""
    edit: Any
    selector: TokenSelector
    key_bit: int | None = None
    """For an `AttentionEdit`, the index of its `keys` in the condition's `key_selectors`."""
    row_count: int = 1
    """More than 1 if the edit has a value for each position that it selects."""
    source: HookSite | None = None
    """The earlier site that the edit also reads, as a transcoder does."""


class Condition:
    """The interventions of one request, sorted by where each acts.

    Args:
        interventions: The interventions, in the order in which they apply.
        backbone: The model.
        get_hook_names: Returns the hook points that a `Hook`'s name matches.

    Raises:
        TypeError: An intervention is not a complete edit.
        ValueError: An intervention does not fit the model.
    """

    def __init__(
        self,
        interventions: Interventions,
        backbone: Backbone,
        get_hook_names: Callable[[Any], list[str]],
    ) -> None:
        self.interventions = normalize_interventions(interventions)
        self.site_edits: list[SiteEdit] = []
        self.key_selectors: list[TokenSelector] = []
        self.logit_edits: list[LogitEdit] = []
        self.hooks: dict[str, list[Hook]] = {}
        self.calibrated_edits: list[CalibratedIntervention] = []
        self.rescore: Rescore | None = None
        edit_counts: Counter[str] = Counter()
        for edit in (edit for item in self.interventions for edit in item.get_edits()):
            if isinstance(edit, BaseEdit):
                edit.normalize_address()  # A user's `__post_init__` may not have called ours.
            hash(edit)  # Equal edits share work, so one that cannot be compared must fail now.
            if isinstance(edit, BaseEdit | AttentionEdit):
                for site_edit in self._resolve_sites(edit, backbone):
                    self.site_edits.append(
                        site_edit._replace(order=edit_counts[site_edit.site.name])
                    )
                    edit_counts[site_edit.site.name] += 1
            elif isinstance(edit, LogitEdit):
                _validate_apply(edit, LogitEdit)
                edit.validate(backbone.vocabulary, self.logit_edits)
                self.logit_edits.append(edit)
            elif isinstance(edit, Hook):
                for name in get_hook_names(edit.name):
                    self.hooks.setdefault(name, []).append(edit)
            elif isinstance(edit, CalibratedIntervention):
                if type(edit).calibrate is CalibratedIntervention.calibrate:
                    raise TypeError(f"{type(edit).__name__} needs calibrate(self, batch).")
                edit.validate(backbone)
                self.calibrated_edits.append(edit)
            elif isinstance(edit, Rescore):
                if self.rescore:
                    raise ValueError(
                        f"{list(self.interventions)} rescore tokens with both "
                        f"{self.rescore.decoding!r} and {edit.decoding!r}. Turn one of them off."
                    )
                self.rescore = edit
            else:
                raise TypeError(f"{edit!r} does nothing. Subclass ActivationEdit or LogitEdit.")

    @property
    def vision_key(self) -> Hashable:
        """Equal for two conditions under which an image has the same features."""
        edits = (item.edit for item in self.site_edits if item.site.component == "vision")
        hooks = (tuple(hooks) for name, hooks in self.hooks.items() if not is_decoder_site(name))
        return (*edits, *hooks)

    @property
    def selectors(self) -> list[TokenSelector]:
        """The distinct selectors of its edits, and of their keys."""
        return [*dict.fromkeys([*(item.selector for item in self.site_edits), *self.key_selectors])]

    @cached_property
    def position_dependent_edits(self) -> list[SiteEdit]:
        """An entry for each edit that the roles of a sequence do not suffice to validate."""
        return [
            item
            for item in {id(item.edit): item for item in self.site_edits}.values()
            if item.row_count > 1 or item.key_bit is not None or item.selector.reads_layout
        ]

    @property
    def needs_full_length(self) -> bool:
        """Whether an edit may address generated positions that a shorter run would not have."""
        return any(x.positions and x.selects_any_generated for x in self.selectors) or any(
            item.row_count > 1 and item.selector.selects_any_generated for item in self.site_edits
        )

    @property
    def mean_site_names(self) -> list[str]:
        """The sites at which `Replace("mean")` still needs the example's mean."""
        return [x.site.name for x in self.site_edits if getattr(x.edit, "uses_mean", False)]

    def resolve_means(self, means: Mapping[str, Tensor]) -> "Condition":
        """Return a copy in which `Replace("mean")` has the value that `means` gives its site."""
        resolved = copy(self)
        resolved.site_edits = [
            item._replace(edit=replace(item.edit, value=means[item.site.name]))
            if getattr(item.edit, "uses_mean", False)
            else item
            for item in self.site_edits
        ]
        return resolved

    def substitute_edits(
        self,
        replacements: Mapping[Any, Interventions],
        backbone: Backbone,
        get_hook_names: Callable[[Any], list[str]],
    ) -> "Condition":
        """Return a condition that has the same `interventions`, but runs `replacements`."""
        edits: list[Intervention] = []
        for edit in (edit for item in self.interventions for edit in item.get_edits()):
            edits += normalize_interventions(replacements.get(edit, edit))
        substituted = Condition(edits, backbone, get_hook_names)
        substituted.interventions = self.interventions
        return substituted

    def validate_roles(self, roles: Collection[Role]) -> None:
        """Raise if an intervention can touch nothing in a sequence that has only `roles`."""
        untouched = [item for item in self.interventions if not item.affects_roles(roles)]
        if Role.IMAGE not in roles:
            untouched += [x.edit for x in self.site_edits if x.site.component == "vision"]
        if untouched:
            raise ValueError(
                f"{untouched[0]!r} selects no position: this run has only "
                f"{', '.join(normalize_roles(roles))} positions. Change its roles, or give the run "
                "an image or generated tokens."
            )

    def _resolve_sites(self, edit: Any, backbone: Backbone) -> list[SiteEdit]:
        def resolve_selector(tokens: Any) -> TokenSelector:
            return normalize_selector(tokens).resolve_tokens(
                backbone.vocabulary, backbone.config.vocab_size
            )

        if isinstance(edit, BaseEdit):
            _validate_apply(edit, BaseEdit)
            sites, selector = (
                _get_sites(edit.hook, edit.layer, backbone),
                resolve_selector(edit.selector),
            )
            for site in sites:
                _validate_edit(edit, site, selector)
            if len(sites) == 1:
                _warn_if_unread(sites[0], selector, backbone)
            parameters = edit.get_parameters(sites[0].shape).values()
            row_count = max(map(len, parameters), default=1)
            source = _get_source_site(edit, sites, backbone)
            return [SiteEdit(site, 0, edit, selector, None, row_count, source) for site in sites]
        if (keys := resolve_selector(edit.keys)) not in self.key_selectors:
            self.key_selectors.append(keys)
            validate_integer(
                "The number of distinct keys", len(self.key_selectors), high=MAX_KEY_SELECTORS
            )
        queries, key_bit = resolve_selector(edit.queries), self.key_selectors.index(keys)
        edit.build_rule(backbone.config.num_attention_heads, key_bit)  # Validates the heads.
        sites = _get_sites("attn_scores", edit.layer, backbone)
        return [SiteEdit(site, 0, edit, queries, key_bit) for site in sites]


def _get_site(name: str, backbone: Backbone) -> HookSite:
    if name not in backbone.hook_sites:
        raise ValueError(f"{backbone.name} has no {name}. model.hook_names() lists its points.")
    return backbone.hook_sites[name]


def _get_sites(hook: str, layer: Any, backbone: Backbone) -> list[HookSite]:
    if not has_layers(hook):
        return [_get_site(get_site_name(hook), backbone)]
    is_vision = hook.startswith("vision.")
    layer_count = len(backbone.get_vision_blocks() if is_vision else backbone.decoder.layers)
    if not layer_count:
        raise ValueError(f"{backbone.name} has no vision tower. Use hook='projector.out'.")
    layers = resolve_layers(layer, layer_count)
    return [_get_site(get_site_name(hook, index), backbone) for index in layers]


def _get_source_site(edit: BaseEdit, sites: list[HookSite], backbone: Backbone) -> HookSite | None:
    """Sequences fork only between stages, so both sites of one stage see the same tokens."""
    if (name := edit.get_source_name()) is None:
        return None
    source, names = _get_site(name, backbone), list(backbone.hook_sites)
    for site in sites:
        is_same_stage = source.stage == site.stage and source.component == site.component
        if site.component != "decoder" or not (
            is_same_stage and names.index(name) < names.index(site.name)
        ):
            raise ValueError(
                f"{type(edit).__name__} reads {name} and writes {site.name}, but an edit can only "
                "read an earlier site of the same decoder block, and write up to its mlp_out. "
                "Attach the transcoder with model.saes instead."
            )
    edit.validate_source(source)
    return source


def _validate_apply(edit: Any, base_class: Any) -> None:
    names = list(inspect.signature(base_class.apply).parameters)
    try:
        if type(edit).apply is base_class.apply:
            raise TypeError
        inspect.signature(edit.apply).bind(*names[1:])
    except TypeError:
        raise TypeError(f"{type(edit).__name__} needs apply({', '.join(names)}).") from None


def _validate_edit(edit: BaseEdit, site: HookSite, selector: TokenSelector) -> None:
    if edit.units is not None:
        validate_integer(f"At {site.name}, unit", max(edit.units), high=site.shape[0] - 1)
    edit.validate(site)
    whole_images = TokenSelector(roles=selector.roles, image_index=selector.image_index)
    if site.component == "vision" and (
        selector != whole_images or Role.IMAGE not in selector.roles
    ):
        raise ValueError(
            f"{site.name} precedes the sequence's positions, so an edit there selects whole "
            f"images, not {selector}. Pass tokens='image' or image_index, or use hook='embed'."
        )


def _warn_if_unread(site: HookSite, selector: TokenSelector, backbone: Backbone) -> None:
    """This is no error, since a sweep over all layers includes such a site."""
    if site.component == "vision":
        is_unread = (
            site.name.startswith("vision_blocks.") and site.stage > backbone.last_vision_layer
        )
    else:
        is_after_attention = site.stage >= 2 * len(backbone.decoder.layers) - 1
        is_unread = is_after_attention and set(selector.roles) <= {Role.SYSTEM, Role.IMAGE}
    if is_unread:
        warnings.warn(
            f"An edit of {selector} at {site.name} cannot change any generated token, because no "
            "later block reads it.",
            stacklevel=1,
        )
