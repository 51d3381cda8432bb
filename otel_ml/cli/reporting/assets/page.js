// Draws the figures that can be seen, and again when the theme changes.

const KINDS = { lines, stack, bars, heat, spreads, explorer };
const drawers = new Map();

async function drawAll() {
  delete document.body.dataset.ready;
  for (const figure of document.querySelectorAll("figure")) {
    if (figure.closest("details:not([open])")) continue;
    try {
      if (!drawers.has(figure)) drawers.set(figure, KINDS[figure.dataset.chart](figure, numbersOf(figure)));
      await drawers.get(figure)();
    } catch (error) {
      reportError(error); // The other charts are still drawn.
    }
  }
  document.body.dataset.ready = "";
}

const theme = document.getElementById("theme");
theme.hidden = false;
theme.onclick = () => {
  document.documentElement.dataset.theme = isDark() ? "light" : "dark";
  drawAll();
};
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
for (const details of document.querySelectorAll("details:has(figure)")) details.ontoggle = drawAll;

// In a notebook's frame, following a link would load the notebook there.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = (event) => {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
    if (link.dataset.tensor) showTensor(link.dataset.tensor);
  };
}

document.body.classList.add("drawn");
drawAll();
