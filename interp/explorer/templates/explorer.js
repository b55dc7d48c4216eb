// Displays the HTML that the kernel renders, and sends each action back to it.
{% include "shared.js" %}
{% include "report.js" %}
{% include "morph.js" %}
{% include "box_selection.js" %}

const downloadFile = ({ file_name: fileName, html }) => {
  const href = URL.createObjectURL(new Blob([html], { type: "text/html" }));
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
};

// The clipboard is unavailable on a page served over HTTP, so the code is also selected.
const copyCode = async (root, button) => {
  const details = root.querySelector(".code");
  details.open = true;
  getSelection().selectAllChildren(details.querySelector("pre"));
  try {
    await navigator.clipboard.writeText(details.querySelector("pre").textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Press Ctrl+C to copy";
  }
};

const bindActions = (root, sendAction) => {
  const getValue = (input) => (["number", "range"].includes(input.type) ? input.valueAsNumber : input.value);
  const sendElementAction = ({ dataset }, inputs = []) =>
    sendAction(dataset.action, [...JSON.parse(dataset.arguments ?? "[]"), ...inputs.map(getValue)]);

  root.addEventListener("click", ({ target }) => {
    const control = target.closest(":is(button, [role=button])[data-action]");
    if (target.dataset.query) {
      const { promptLength } = target.closest("[data-prompt-length]").dataset;
      sendAction("select_word", [target.dataset.query - promptLength]);
    } else if (control?.dataset.action === "copy_code") copyCode(root, control);
    else if (control) sendElementAction(control);
  });
  root.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (target.matches("form input") && key === "Enter") target.form.requestSubmit();
    else if (target.matches("[role=button][data-action]") && ["Enter", " "].includes(key)) target.click();
    else return;
    event.preventDefault();
  });
  root.addEventListener("submit", (event) => {
    event.preventDefault();
    sendElementAction(event.target, [...event.target.querySelectorAll("input")]);
  });
  root.addEventListener("change", ({ target }) => target.dataset.action && sendElementAction(target, [target]));
  enableBoxSelection(root, (edges) => sendAction("search_region", edges));
};

const initialize = ({ model }) => model.on("msg:custom", downloadFile);

const render = ({ model, el }) => {
  const appendDiv = (parent, className = "") =>
    parent.appendChild(Object.assign(document.createElement("div"), { className }));
  const bindTrait = (name, update) => {
    model.on(`change:${name}`, () => update(model.get(name)));
    update(model.get(name));
  };
  const root = appendDiv(el, "interp explorer mathjax_ignore tex2jax_ignore");
  morphHtml(appendDiv(root), model.get("_live_marker"));
  const alert = Object.assign(appendDiv(root, "action-error"), { role: "alert" });
  bindTrait("_error", (message) => {
    Object.assign(alert, { textContent: message, hidden: !message });
    if (message) alert.scrollIntoView({ block: "nearest" });
  });
  for (const name of model.get("_region_names")) {
    const region = appendDiv(root, `region-${name}`);
    bindTrait(`_${name}_html`, (html) => {
      morphHtml(region, html ?? "");
      addTabStops(region);
      initializeReports(region); // In marimo, `region` is in a shadow tree that `document` does not search.
    });
  }
  enableCellNavigation(root);
  bindActions(root, (action, values) => model.send({ action, arguments: values }));
};

export default { initialize, render };
