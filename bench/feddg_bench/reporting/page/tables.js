// Sorting and scrolling tables, copying their LaTeX, and opening the row that a link leads to.

const alphabet = new Intl.Collator("en", { numeric: true });
const UNITS = { kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12 };

// A cell's first number, as in "81.2 ± 0.4", "[-0.3, +1.2]", "<0.001", "2,400" or "1.5 GB". Otherwise NaN.
function numberIn(text) {
  const [, digits, unit] = text.match(/^[[<]?([+-]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[+-]?\d+)?)(?: ([kMGT]B))?/) ?? [];
  return digits ? Number(digits.replaceAll(",", "")) * (UNITS[unit] ?? 1) : NaN;
}

// A click sorts numbers from the largest and names from A, the next the other way, and a third undoes it.
function makeSortable(table) {
  const body = table.tBodies[0];
  const original = [...body.rows];
  // A line such as "with GA" belongs to the one above it, which sorting takes away.
  original.slice(1).forEach((row, above) => {
    if (row.cells[0].textContent.startsWith("with ")) row.cells[0].dataset.of = original[above].cells[0].textContent;
  });
  const headings = [...table.tHead.lastElementChild.cells];
  headings.forEach((heading, column) => {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    heading.addEventListener("click", () => {
      const numeric = heading.classList.contains("r");
      const orders = numeric ? ["descending", "ascending"] : ["ascending", "descending"];
      const order = orders[orders.indexOf(heading.getAttribute("aria-sort")) + 1];
      headings.forEach((each) => each.removeAttribute("aria-sort"));
      const sign = order === "ascending" ? 1 : -1;
      const lines = original.map((row) => {
        const text = row.cells[column].textContent;
        return { row, text, number: numeric ? numberIn(text) : NaN };
      });
      if (order) {
        heading.setAttribute("aria-sort", order);
        // Cells with no number, such as "missing", go last either way.
        lines.sort((a, b) => isNaN(a.number) - isNaN(b.number)
          || sign * (isNaN(a.number) ? alphabet.compare(a.text, b.text) : a.number - b.number));
      }
      body.classList.toggle("sorted", Boolean(order));
      body.append(...lines.map((line) => line.row));
    });
  });
}

async function copyLatex(button) {
  const source = button.closest("article").querySelector(".source");
  const code = source.querySelector("pre");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // A browser gives no clipboard to a page that is served over plain HTTP.
    source.open = true;
    getSelection().selectAllChildren(code);
    button.textContent = "Selected below";
  }
  setTimeout(() => (button.textContent = "Copy LaTeX"), 2000);
}

function openLinkedRow(hash) {
  const details = document.getElementById(hash.slice(1))?.closest("details");
  if (details) details.open = true;
}

// Say so where a table has more columns than fit, and fade each edge that hides some.
function watchEdges(box) {
  const update = () => {
    box.previousElementSibling.hidden = box.scrollWidth <= box.clientWidth + 1;
    box.classList.toggle("moved", box.scrollLeft > 0);
    box.classList.toggle("cut", box.scrollLeft + box.clientWidth < box.scrollWidth - 1);
  };
  new ResizeObserver(update).observe(box);
  box.addEventListener("scroll", update);
}

document.querySelectorAll(".scroll table").forEach(makeSortable);
document.querySelectorAll(".scroll").forEach(watchEdges);
for (const button of document.querySelectorAll(".copy")) {
  button.hidden = false;
  button.addEventListener("click", () => copyLatex(button));
}
document.addEventListener("click", (event) => openLinkedRow(event.target.closest("a")?.hash ?? ""));
openLinkedRow(location.hash);
