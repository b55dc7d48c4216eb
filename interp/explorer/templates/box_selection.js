// Selects a box by dragging, or with Shift and the arrow keys and then Enter.
// `onSelect` receives its edges in the pixels of the original image.
const enableBoxSelection = (root, onSelect) => {
  const outline = Object.assign(document.createElement("span"), { className: "drag-box" });
  let anchorCell = null;
  let dragStart = null;

  // Returns the edges around `rectangles`, as fractions of the container's size.
  const getEdges = (container, rectangles) => {
    const { x, y, width, height } = container.getBoundingClientRect();
    const xs = rectangles.flatMap(({ left, right }) => [left, right]).map((edge) => (edge - x) / width);
    const ys = rectangles.flatMap(({ top, bottom }) => [top, bottom]).map((edge) => (edge - y) / height);
    const edges = [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
    return edges.map((edge) => Math.min(Math.max(edge, 0), 1));
  };
  const drawBox = (container, rectangles) => {
    const [left, top, right, bottom] = getEdges(container, rectangles).map((edge) => 100 * edge);
    outline.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
    container.append(outline);
  };
  const submitBox = (container, rectangles) => {
    const size = container.dataset.size.split(",");
    outline.remove();
    onSelect(getEdges(container, rectangles).map((edge, index) => edge * size[index % 2]));
  };
  const getContainer = (element) => element.closest(".searchable .image-container");
  const getPoint = (event) => new DOMRect(event.clientX, event.clientY);
  const getCellRectangles = (cell) => [anchorCell ?? cell, cell].map((x) => x.getBoundingClientRect());

  root.addEventListener("pointerdown", (event) => {
    const container = getContainer(event.target);
    if (!container || event.button) return;
    anchorCell = null;
    dragStart = { container, point: getPoint(event), target: event.target };
    container.setPointerCapture(event.pointerId);
  });
  root.addEventListener("pointermove", (event) => {
    if (dragStart) drawBox(dragStart.container, [dragStart.point, getPoint(event)]);
  });
  root.addEventListener("pointerup", (event) => {
    if (!dragStart) return;
    const { container, point, target } = dragStart;
    const isDrag = Math.min(Math.abs(event.clientX - point.x), Math.abs(event.clientY - point.y)) > 3;
    dragStart = null;
    submitBox(container, isDrag ? [point, getPoint(event)] : getCellRectangles(target));
  });
  root.addEventListener("pointercancel", () => {
    dragStart = null;
    outline.remove();
  });
  root.addEventListener(
    "keydown",
    ({ target, key, shiftKey }) => {
      const container = getContainer(target);
      if (!container || key === "Shift") return;
      if (key === "Enter") submitBox(container, getCellRectangles(target));
      anchorCell = shiftKey && key.startsWith("Arrow") ? (anchorCell ?? target) : null;
      if (!anchorCell) outline.remove();
    },
    { capture: true },
  );
  root.addEventListener("focusin", ({ target }) => {
    if (anchorCell && getContainer(target)) drawBox(getContainer(target), getCellRectangles(target));
  });
};
