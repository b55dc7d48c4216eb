const initializeReport = (root) => {
  root.dataset.ready = "";
  for (const element of root.querySelectorAll(".scripted")) element.style.display = "";
  root.querySelector(".unscripted")?.remove();

  for (const table of root.querySelectorAll(".scores")) {
    const body = table.tBodies[0];
    const rows = [...body.rows];
    const headers = [...table.tHead.rows[0].cells];
    const collator = new Intl.Collator("en", { numeric: true });
    headers.forEach((header, index) => {
      header.querySelector("button").onclick = () => {
        const sign = header.ariaSort === "ascending" ? -1 : 1;
        for (const other of headers) other.removeAttribute("aria-sort");
        header.ariaSort = sign > 0 ? "ascending" : "descending";
        const compareCells = (first, second) => {
          if (!first.dataset.value) return sign * collator.compare(first.textContent, second.textContent);
          const [x, y] = [Number(first.dataset.value), Number(second.dataset.value)];
          return Number.isNaN(x) - Number.isNaN(y) || sign * (x - y) || 0; // Undefined values are last.
        };
        body.append(...rows.toSorted((first, second) => compareCells(first.cells[index], second.cells[index])));
      };
    });
  }

  root.querySelector("input")?.addEventListener("input", ({ target }) => {
    const rows = [...root.querySelector(".scores tbody").rows];
    const query = target.value.toLowerCase();
    for (const row of rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(query);
    const count = rows.filter((row) => !row.hidden).length;
    root.querySelector("output").value = `${count} of ${rows.length} rows`;
  });

  root.querySelector("select")?.addEventListener("change", ({ target }) => {
    for (const outputs of root.querySelectorAll(".outputs")) {
      [...outputs.children].slice(1).forEach((output, index) => {
        output.hidden = index !== target.selectedIndex;
      });
    }
  });
};

// Initializes each report inside `parent` once, even if the page repeats this script.
const initializeReports = (parent) =>
  parent.querySelectorAll(".interp.report:not([data-ready])").forEach(initializeReport);
