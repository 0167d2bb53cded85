// Sorts the layer table, and folds all but its first rows away. Without this script every row shows.
const table = document.getElementById("layer-table");
if (table) {
  const body = table.tBodies[0];
  const headings = [...table.tHead.rows[0].cells];
  const collator = new Intl.Collator(undefined, { numeric: true });

  headings.forEach((heading, column) => {
    heading.addEventListener("click", () => {
      const ascending = heading.getAttribute("aria-sort") !== "ascending";
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      const keyed = [...body.rows].map((row) => {
        const cell = row.cells[column];
        return { row, text: cell.textContent.trim(), value: Number(cell.dataset.v) };
      });
      keyed.sort((a, b) => {
        const blanks = (a.text === "-") - (b.text === "-"); // last in either direction
        const order = Number.isNaN(a.value) ? collator.compare(a.text, b.text) : a.value - b.value;
        return blanks || (ascending ? order : -order);
      });
      body.replaceChildren(...keyed.map((entry) => entry.row));
    });
  });

  const more = document.getElementById("more");
  if (body.rows.length > 16) {
    const label = more.textContent;
    table.classList.add("folded");
    more.hidden = false;
    more.addEventListener("click", () => {
      more.textContent = table.classList.toggle("folded") ? label : "Show fewer";
    });
  }
}
