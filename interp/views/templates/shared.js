// Calls `initialize` once per view of class `viewClass`, even if the page repeats this script.
const initializeViews = (viewClass, initialize) => {
  for (const root of document.querySelectorAll(`.interp.${viewClass}:not([data-ready])`)) {
    root.dataset.ready = "";
    for (const element of root.querySelectorAll(".scripted")) element.hidden = false;
    for (const element of root.querySelectorAll(".unscripted")) element.hidden = true;
    initialize(root, JSON.parse(root.dataset.json ?? "null"));
  }
};

const bindButtons = (root, onSelect) => {
  const buttons = [...root.querySelectorAll(".buttons button")];
  buttons.forEach((button, index) => {
    button.onclick = () => {
      buttons.forEach((other) => other.setAttribute("aria-pressed", other === button));
      onSelect(index);
    };
  });
};

// Gives each group of patches or tokens one tab stop.
const addTabStops = (root) => {
  for (const group of root.querySelectorAll(".cells:not(:has([data-pos][tabindex='0']))")) {
    const selectors = ["[aria-pressed=true]", "[data-query]", "[data-pos]"];
    const cell = selectors.map((selector) => group.querySelector(selector)).find(Boolean);
    if (cell) cell.tabIndex = 0;
  }
};

// Returns the nearest cell in the row above (`sign` -1) or below (`sign` 1).
const findVerticalNeighbour = (cells, cell, sign) => {
  const origin = cell.getBoundingClientRect();
  const distances = cells.map((other) => {
    const { top, left } = other.getBoundingClientRect();
    const offset = sign * (top - origin.top);
    return offset > 2 ? 100 * Math.round(offset) + Math.abs(left - origin.left) : Infinity;
  });
  const minimum = Math.min(...distances);
  return minimum < Infinity ? cells[distances.indexOf(minimum)] : undefined;
};

// Arrow keys move between cells, Enter and Space click one, and its value is displayed as text.
const enableCellNavigation = (root) => {
  root.dataset.lmSuppressShortcuts = "true"; // JupyterLab would otherwise take these keys.
  addTabStops(root);
  const displayValue = ({ target }) => {
    if (!target.dataset?.pos) return;
    const text = target.textContent && `"${target.textContent}", `;
    target.closest(".sequence").querySelector(".readout").textContent = text + target.title;
  };
  root.addEventListener("focusin", displayValue);
  root.addEventListener("pointerover", displayValue);
  root.addEventListener("keydown", (event) => {
    const cell = event.target;
    if (!cell.dataset.pos) return;
    const cells = [...cell.closest(".cells").querySelectorAll("[data-pos]")];
    const findTarget = {
      ArrowLeft: () => cells[cells.indexOf(cell) - 1],
      ArrowRight: () => cells[cells.indexOf(cell) + 1],
      ArrowUp: () => findVerticalNeighbour(cells, cell, -1),
      ArrowDown: () => findVerticalNeighbour(cells, cell, 1),
      Home: () => cells[0],
      End: () => cells.at(-1),
      Enter: () => cell.click(),
      " ": () => cell.click(),
    }[event.key];
    if (!findTarget) return;
    event.preventDefault();
    event.stopPropagation();
    const target = findTarget();
    if (!target) return;
    target.tabIndex = 0;
    target.focus();
    if (target !== cell) cell.removeAttribute("tabindex");
  });
};
