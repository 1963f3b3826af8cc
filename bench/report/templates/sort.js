// A click on a heading sorts its table. Cells without a number go last either way.
document.addEventListener("click", (event) => {
  const heading = event.target.closest("th");
  if (!heading) return;
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";

  const body = heading.closest("table").tBodies[0];
  const words = new Intl.Collator("en", { numeric: true });
  const order = heading.classList.contains("number")
    ? (a, b) => isNaN(a.number) - isNaN(b.number) || sign * (a.number - b.number) || 0
    : (a, b) => sign * words.compare(a.text, b.text);
  const entries = Array.from(body.rows, (row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return { row, text, number: parseFloat(text.replaceAll(",", "")) };
  });
  body.replaceChildren(...entries.sort(order).map((entry) => entry.row));
});
