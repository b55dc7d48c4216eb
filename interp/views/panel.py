"""Jupyter widget for interactive steering with an SAE latent."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import ipywidgets as widgets

from interp.backbones.chat import Messages, PromptText
from interp.core.sae_encoding import get_sae_site, validate_sae_dimensions, validate_sae_model
from interp.core.tokens import CAPTION_PROMPT, Role
from interp.data.examples import Example
from interp.data.images import ImageInput, load_images
from interp.engine.options import GenerateKwargs
from interp.engine.requests import Generation
from interp.hooked_vlm.arguments import build_examples
from interp.hooked_vlm.continuations import Continuation
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.steer import Steer
from interp.utils.validation import validate_integer
from interp.views.conditions import render_comparison
from interp.views.page import View
from interp.views.sequence import encode_image
from interp.views.snapshot import Snapshot
from interp.views.tasks import TaskRunner


class _Settings(NamedTuple):
    latent: int
    layer: int
    strength: float
    role: str


class _TaskButton(widgets.Button):
    """Starts a task. `click` waits for it, but a click in the browser leaves the kernel free."""

    def __init__(self, wait_until_idle: Callable[[], None]) -> None:
        super().__init__(description="Steer", button_style="primary")
        self._wait_until_idle = wait_until_idle

    def click(self) -> None:
        super().click()
        self._wait_until_idle()

    def _handle_button_msg(self, _: object, content: dict[str, Any], buffers: object) -> None:
        if content.get("event") == "click":
            super().click()


class SteeringPanel(widgets.VBox):
    """Controls for a latent, layer and strength, with the steered and baseline captions.

    The strength is a fraction of the residual stream's norm. The steered caption streams, and is
    removed when a control changes. Without a kernel, a notebook displays the last state.

    Args:
        model: The model to steer.
        image: The image to caption.
        sae: The SAE whose decoder rows are the steering directions.
        latent: The initial latent id.
        prompt: Text or chat messages.
        continuation: The start of both captions, as text or token ids.
        **options: Options of `HookedVLM.generate`. `max_new_tokens` defaults to 64.

    Attributes:
        steer: The intervention of the last completed run, or None before the first.
        generation: The generation of the last completed run, initially the baseline.

    Raises:
        ValueError: If `latent` is out of range, or the SAE does not match the model.
    """

    def __init__(
        self,
        model: HookedVLM,
        image: ImageInput | Example,
        sae: Any,
        latent: int = 0,
        prompt: PromptText | Messages = CAPTION_PROMPT,
        *,
        continuation: Continuation = None,
        **options: Unpack[GenerateKwargs],
    ) -> None:
        if site := get_sae_site(sae):
            validate_sae_model(sae, model)
        else:
            validate_sae_dimensions(sae, model.cfg.d_model, None)
        self._hook, layer = site or ("resid_post", 0)
        is_vision_site = self._hook.startswith(("vision", "projector"))
        layer_count = len(model.vision_blocks) if is_vision_site else model.cfg.n_layers
        max_latent, self._has_layer = sae.cfg.d_sae - 1, layer is not None
        self._model, self._sae = model, sae
        self._examples = build_examples([image], prompt, continuation)
        self._options: GenerateKwargs = {"max_new_tokens": 64, "progress": False, **options}
        self.latent = widgets.BoundedIntText(
            validate_integer("latent", latent, high=max_latent),
            max=max_latent,
            description="Latent",
        )
        self.layer = widgets.IntSlider(
            layer or 0, max=layer_count - 1, description="Layer", disabled=layer is None
        )
        self.strength = widgets.FloatSlider(0.2, min=-1, max=1, step=0.02, description="Strength")
        roles = ["image"] if is_vision_site else ["generated", "image", "prompt"]
        self.roles = widgets.Dropdown(options=roles, description="At")
        self._runner, self._lock = TaskRunner(self._refresh), threading.RLock()
        self.button = _TaskButton(self._runner.wait_until_idle)
        self.button.on_click(self._handle_click)
        self.output = widgets.HTML()
        [self._baseline] = model.generate(self._examples, **self._options)
        self._images = list(map(encode_image, load_images(self._baseline.image)))
        self.steer: Steer | None = None
        self.generation = self._baseline
        self._snapshot = Snapshot(lambda: self.output.value)
        controls = [self.latent, self.layer, self.strength, self.roles]
        for control in controls:
            control.observe(lambda _: self._refresh(), "value")
        row = widgets.HBox([*controls, self.button], layout={"flex_flow": "row wrap"})
        super().__init__([row, self.output, widgets.HTML(self._snapshot.live_marker)])
        self._refresh()

    def _ipython_display_(self) -> None:
        self._snapshot.display_with_widget(self)

    def _get_settings(self) -> _Settings:
        return _Settings(self.latent.value, self.layer.value, self.strength.value, self.roles.value)

    def _handle_click(self, _: object) -> None:
        with self._lock:
            settings = self._get_settings()
            task = self._runner.get_task(settings)
            if task and task.status == "running":
                self._runner.cancel_task(task)
            else:
                if task:  # The model's hooks or the image file may have changed.
                    self._runner.remove_task(task)
                self._runner.ensure_task(settings, "Steering", lambda: self._generate(settings))
            self._refresh()

    def _generate(self, settings: _Settings) -> tuple[Steer, Generation]:
        steer = Steer(
            self._sae.W_dec[settings.latent],
            settings.layer if self._has_layer else None,
            settings.strength,
            (Role(settings.role),),
            norm_scaled=True,
            hook=self._hook,
        )
        return steer, self._model.generate(self._examples, interventions=steer, **self._options)[0]

    def _refresh(self) -> None:
        with self._lock:
            settings, baseline = self._get_settings(), self._baseline
            self._runner.retain_tasks([settings])
            task = self._runner.get_task(settings)
            name = "latent {}, layer {}, strength {:.2f}, at {} positions".format(*settings)
            texts = {"baseline": [*baseline.continuation, *baseline.token_ids]}
            is_running = task is not None and task.status == "running"
            if task and task.status == "done":
                self.steer, self.generation = task.result
                texts[name] = [*baseline.continuation, *self.generation.token_ids]
            elif task and is_running:
                texts[name] = [*baseline.continuation, *task.token_ids.get(0, ())]
            comparison = render_comparison(self._model, baseline.image, self._images, texts)
            self.output.value = View.render("panel.html", "", task=task, view=comparison).html
            self.button.description = "Cancel" if is_running else "Steer"
            if not is_running:
                self._snapshot.update_output()
