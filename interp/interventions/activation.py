"""Base classes for edits of the activation at a hook site."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.core.hook_sites import HookSite, has_layers, parse_site_name
from interp.core.tokens import Role, normalize_roles
from interp.interventions.base import Intervention, UnitSampler
from interp.interventions.layers import Layers, normalize_layers
from interp.interventions.token_selector import TokenSelector, normalize_selector
from interp.utils.validation import validate_integers

Shape = tuple[int, ...]


class BaseEdit(Intervention):
    """What the engine reads of an edit. It has no fields, so a subclass chooses their order."""

    hook: str = "resid_post"
    layer: Any
    tokens: Any = None
    units: Any = None
    batched_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "apply" in vars(cls) and "batched_fields" not in vars(cls):
            cls.batched_fields = ()  # An inherited list describes another `apply`.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.normalize_address()

    def normalize_address(self) -> None:
        """Validate `hook`, `layer`, `tokens` and `units`, and store their canonical forms.

        Raises:
            ValueError: `layer` conflicts with `hook`, or an index is invalid.
        """
        hook, named_layer = parse_site_name(self.hook)
        layer = normalize_layers("layer", self.layer)
        if layer is not None and (named_layer not in (None, layer) or not has_layers(hook)):
            raise ValueError(f"hook={self.hook!r} cannot take layer={layer}. Leave layer out.")
        values = {
            "hook": hook,
            "layer": named_layer if layer is None else layer,
            "tokens": None if self.tokens is None else normalize_selector(self.tokens),
            "units": None if self.units is None else tuple(validate_integers("unit", self.units)),
        }
        self._set_fields(
            **{name: value for name, value in values.items() if name in self.get_settings()}
        )

    @property
    def selector(self) -> TokenSelector:
        """The positions that are edited."""
        return self.tokens or TokenSelector()

    def apply(self, activation: Float[Tensor, "token ..."]) -> Float[Tensor, "token ..."]:
        """Return the new float32 activation. A token's result may depend only on that token.

        `activation` is a copy, so it may be changed in place and returned.

        Args:
            activation: The float32 activations of tokens from any number of sequences.

        Returns:
            A tensor of the same shape.
        """
        raise NotImplementedError

    def affects_roles(self, roles: Collection[Role]) -> bool:
        return self.selector.can_select(roles)

    def validate(self, site: HookSite) -> None:
        """Raise if this edit does not fit `site`.

        Args:
            site: The hook site, with its name and shape.

        Raises:
            ValueError: The edit cannot be applied at `site`.
        """

    def get_source_name(self) -> str | None:
        """Return an earlier site of the same block that `apply` reads, as `self.source`.

        Returns:
            The site's full name, or None if the edit reads only the site that it writes.
        """
        return None

    def validate_source(self, site: HookSite) -> None:
        """Raise if this edit cannot read `site`.

        Args:
            site: The site that `get_source_name` names.

        Raises:
            ValueError: The edit does not fit `site`.
        """

    def get_input_shape(self, site_shape: Shape) -> Shape:
        """Return the shape per token in which `apply` takes the activation.

        Args:
            site_shape: The shape per token of the hook site's activation.

        Returns:
            A shape with as many elements as `site_shape`.
        """
        return site_shape

    def get_parameters(self, site_shape: Shape) -> dict[str, Float[Tensor, "row ..."]]:
        """Return each of `batched_fields` as one row, or as one row per selected token.

        Args:
            site_shape: The shape per token of the hook site's activation.

        Returns:
            A tensor with a leading row axis, by field name.
        """
        return {name: torch.as_tensor(getattr(self, name))[None] for name in self.batched_fields}

    def get_batch_key(self) -> Any:
        """Return a key that is equal for edits at one site that one call of `apply` can compute.

        Returns:
            A hashable key.
        """
        if not self.batched_fields:
            return self
        return type(self), *(
            id(value) if isinstance(value, Tensor | nn.Module) else value
            for name, value in self.get_settings().items()
            if name not in (*self.batched_fields, "tokens", "roles", "units")
        )

    def bind_parameters(self, parameters: Mapping[str, Float[Tensor, "token ..."]]) -> Self:
        """Return a copy whose `batched_fields` hold a value for each token.

        Args:
            parameters: A tensor with a leading token axis, by field name.

        Returns:
            The copy on which `apply` is called.
        """
        bound = copy(self)
        bound._set_fields(**parameters)
        return bound

    @property
    def has_layer(self) -> bool:
        return has_layers(parse_site_name(self.hook)[0])

    def replace_units(
        self, sample_units: UnitSampler, get_unit_count: Callable[[str], int]
    ) -> Self:
        if self.units is None:
            return self
        return replace(self, units=sample_units(self.units, get_unit_count(self.hook)))  # type: ignore[call-arg]


@dataclass(frozen=True, kw_only=True)
class ActivationEdit(BaseEdit):
    """The base class for an edit at any hook site.

    A subclass is a frozen dataclass whose fields hold all that it depends on, and defines
    `apply(activation)`. That takes float32 values of shape [token, width], or [token, head, d_head]
    at "q", "k", "v" and "z". Its result is kept only at the selected `tokens` and `units`.

    Args:
        hook: The site's short name, such as "resid_post", "z", "mlp.post" or "logits".
        layer: One layer, several or a `DepthRange`. By default, all.
        tokens: A `TokenSelector`, or roles. By default, all positions.
        units: Indices on the first axis after the token axis: heads, neurons, channels or token
            ids. By default, all.

    Attributes:
        batched_fields: Numeric or tensor fields that `apply` also accepts as tensors with a leading
            token axis. Edits that differ only in those, in `tokens` or in `units` then run as one
            call, so such an `apply` must not read `tokens` or `units`.

    Raises:
        ValueError: `hook` is unknown, or `layer` or `units` is empty or negative.
    """

    hook: str = "resid_post"
    layer: Layers = None
    tokens: TokenSelector | str | Iterable[str] | None = None
    units: int | Iterable[int] | None = None


class ResidualEdit(BaseEdit):
    """An edit of the residual stream leaving block `layer`, at the positions that have `roles`.

    A subclass is a frozen dataclass that declares `layer` and `roles` among its fields, in any
    order. It is otherwise the same as an `ActivationEdit`.
    """

    roles: Any

    def __post_init__(self) -> None:
        if not {"layer", "roles"} <= set(self.get_settings()):
            raise TypeError(
                f"{type(self).__name__} needs two fields, as in `layer: int` and "
                '`roles: tuple = ("generated",)`.'
            )
        super().__post_init__()
        self._set_fields(roles=normalize_roles(self.roles))
        if self.tokens is not None and self.roles != getattr(type(self), "roles", self.roles):
            raise ValueError(
                f"Got both roles={self.roles} and tokens={self.tokens}. Put the roles in tokens."
            )

    @property
    def selector(self) -> TokenSelector:
        return self.tokens or TokenSelector(roles=self.roles)


def validate_layer_given(edit: BaseEdit) -> None:
    """Raise if `layer` is missing. A direction belongs to a layer, so "all" is no default."""
    if edit.layer is None and edit.has_layer:
        raise TypeError(
            f"{type(edit).__name__} needs a layer at hook={edit.hook!r}. For every layer, pass "
            "layer=range(model.cfg.n_layers)."
        )


def get_vector_shape(direction: Float[Tensor, "width"], site_shape: Shape) -> Shape:
    """Return `site_shape`, with the heads flattened if `direction` spans all of them."""
    return (len(direction),) if len(direction) == math.prod(site_shape) else site_shape


def validate_width(direction: Float[Tensor, "width"], site: HookSite) -> None:
    """Raise unless `direction` spans the site, or one of its heads."""
    if len(direction) != get_vector_shape(direction, site.shape)[-1]:
        raise ValueError(
            f"The direction has width {len(direction)}, but {site.name} has shape "
            f"{list(site.shape)}. Use a direction from this model, or from an SAE trained on it."
        )
