// The `shade` macro computes the same styles.
const shadeCell = (cell, value, peak) => {
  const fraction = value && peak ? Math.min(Math.abs(value) / peak, 1) : 0;
  cell.style.backgroundColor = `rgba(${value < 0 ? "40,130,220" : "255,140,0"},${0.7 * fraction})`;
  if (cell.matches(".image")) cell.style.border = fraction >= 0.5 ? "2px solid #fff" : "";
  cell.title = cell.title.split(": ")[0] + (value === undefined ? "" : `: ${value}`);
};

initializeViews("heatmap", (root, data) => {
  enableCellNavigation(root);
  if (!data) return;
  const cells = [...root.querySelectorAll("[data-pos]")];
  const setText = (selector, text) => root.querySelector(selector)?.replaceChildren(text);
  let { query } = data;
  let seriesIndex = 0;

  const renderShading = () => {
    const { description, shadings } = data.series[seriesIndex];
    const [pairs, [imagePeak, textPeak], note] = shadings[query];
    const values = new Map();
    for (let i = 0; i < pairs.length; i += 2) values.set(pairs[i], pairs[i + 1]);
    for (const cell of cells) {
      const position = Number(cell.dataset.pos);
      shadeCell(cell, values.get(position), cell.matches(".image") ? imagePeak : textPeak);
      cell.style.outline = position === query ? "2px solid #888" : "";
      if (cell.dataset.query) cell.ariaPressed = Number(cell.dataset.query) === query;
    }
    const templateValues = [...root.querySelectorAll(".template [data-pos]")]
      .map((cell) => Math.abs(values.get(Number(cell.dataset.pos))))
      .filter(Number.isFinite);
    const hasOneScale = imagePeak === textPeak || !root.querySelector(".image");
    setText(".description", description);
    setText(".note", note);
    setText(".readout", "");
    setText(".peaks", hasOneScale ? textPeak : `${imagePeak} for patches, ${textPeak} for text`);
    setText(".template-peak", templateValues.length ? ` (up to ${Math.max(...templateValues)})` : "");
    root.querySelector(".negative-legend").hidden = !pairs.some((value) => value < 0);
  };

  root.addEventListener("click", ({ target }) => {
    if (!target.dataset.query) return;
    query = Number(target.dataset.query);
    renderShading();
  });
  bindButtons(root, (index) => {
    seriesIndex = index;
    renderShading();
  });
});
