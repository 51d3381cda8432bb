// Any tensor's distribution over time, found by its name.

const MOST_LISTED = 200;

function showTensor(name) {
  document.dispatchEvent(new CustomEvent("tensor", { detail: name }));
}

/** Each tensor has `steps`, and for each step a row of `figures`, named by `columns`, and one of `counts`. */
function explorer(figure, { tensors, first }) {
  const frame = element(figure, "div", { className: "explorer" });
  const [finder, viewer] = [element(frame, "div"), element(frame, "div")];
  const search = element(finder, "input", {
    type: "search",
    placeholder: "Search tensors",
    ariaLabel: "Search tensors",
  });
  const tally = element(finder, "p", { className: "note" });
  const list = element(finder, "div", { className: "names" });
  const title = element(element(viewer, "h3"), "code");
  const about = element(viewer, "span", { className: "note" });
  const history = element(viewer, "div", { className: "plot" });
  const label = element(viewer, "label");
  const when = element(label, "span");
  const slider = element(label, "input", { type: "range", min: 0 });
  const facts = element(viewer, "p", { className: "note" });
  const histogram = element(viewer, "div", { className: "plot histogram" });
  let tensor, columns;

  const figureOf = (key, row) =>
    columns.includes(key) ? tensor.figures[row * columns.length + columns.indexOf(key)] : NaN;
  const column = (key) => tensor.steps.map((_, row) => figureOf(key, row));
  const known = (key) =>
    column(key).filter((_, row) => !tensor.counts.length || Number.isFinite(figureOf("min", row)));

  function fillList() {
    const words = search.value.toLowerCase().split(/\s+/);
    const found = tensors.filter((each) =>
      words.every((word) => `${each.name} ${each.collection}`.toLowerCase().includes(word)),
    );
    const cut = found.length > MOST_LISTED ? `; the first ${MOST_LISTED} are listed` : "";
    tally.textContent = `${found.length.toLocaleString("en")} of ${tensors.length.toLocaleString("en")}${cut}`;
    list.replaceChildren();
    for (const each of found.slice(0, MOST_LISTED)) {
      const onclick = () => choose(each);
      element(list, "button", {
        textContent: each.name,
        className: each.bad ? "alarm" : "",
        ariaPressed: each === tensor,
        onclick,
      });
    }
    return found;
  }

  function select(chosen) {
    tensor = chosen;
    columns = tensor.columns;
    title.textContent = tensor.name;
    about.textContent = tensor.about;
    slider.max = tensor.steps.length - 1;
    slider.value = tensor.counts.length ? column("min").findLastIndex(Number.isFinite) : slider.max;
    for (const button of list.children) button.ariaPressed = button.textContent === tensor.name;
  }

  function choose(chosen) {
    select(chosen);
    return draw();
  }

  function drawHistory() {
    const color = colour(0);
    const mode = known("min").length < 3 ? "lines+markers" : "lines";
    // A step without any finite value would pull the bands down to zero.
    const x = tensor.steps.filter((_, row) => !tensor.counts.length || Number.isFinite(figureOf("min", row)));
    const line = (key, settings) => ({
      x,
      y: known(key),
      name: asText(key),
      mode,
      showlegend: false,
      hovertemplate: "%{y:.4~g}",
      line: { color, width: 0 },
      ...settings,
    });
    const band = (low, high, opacity) => [
      line(low),
      line(high, { fill: "tonexty", fillcolor: color + opacity }),
    ];
    const traces = tensor.counts.length
      ? [
          ...band("min", "max", "1c"),
          ...band("5%", "95%", "38"),
          ...band("25%", "75%", "58"),
          line("median", { line: { color, width: 2 } }),
        ]
      : columns.map((key, number) =>
          line(key, { showlegend: true, line: { color: colour(number), width: 2 } }),
        );
    const bad = tensor.steps.filter((_, row) => figureOf("NaN or Inf", row) > 0);
    return plot(history, [...traces, notFinite(bad)], {
      xaxis: stepAxis(tensor.along, tensor.steps),
      yaxis: axis({}),
      showlegend: !tensor.counts.length,
      ...TOP_EDGE(),
    });
  }

  function drawStep() {
    const row = Number(slider.value);
    const said = columns.filter((key) => !/%|median/.test(key) && Number.isFinite(figureOf(key, row)));
    const told = said.filter((key) => figureOf(key, row) || !["NaN or Inf", "zeros"].includes(key));
    when.textContent = `Step ${tensor.steps[row].toLocaleString("en")}`;
    facts.textContent = told.map((key) => `${key} ${formatted(figureOf(key, row))}`).join(" · ");
    const bins = tensor.counts.length / tensor.steps.length;
    const low = figureOf("min", row);
    histogram.style.visibility = Number.isFinite(low) ? "" : "hidden";
    histogram.hidden = !bins;
    if (!bins) return;
    const width = (figureOf("max", row) - low) / bins;
    // A count is kept as the square root of its share of the greatest, so that thin tails survive in one byte.
    const y = Array.from(tensor.counts.subarray(row * bins, (row + 1) * bins), (root) => root ** 2);
    const x = y.map((_, bin) => low + (bin + 0.5) * width);
    const trace = {
      type: "bar",
      x,
      y,
      marker: { color: colour(0), line: { color: colour(0), width: y.map((count) => (count ? 1 : 0)) } },
      hoverinfo: "x",
    };
    return plot(histogram, [trace], {
      bargap: 0.15,
      hovermode: "x",
      xaxis: axis({ showgrid: false, showline: true }),
      yaxis: { visible: false },
      margin: { l: 44, r: 12, t: 4, b: 24 },
    });
  }

  const draw = () => Promise.all([drawHistory(), drawStep()]);
  slider.oninput = drawStep;
  search.oninput = () => {
    const found = fillList();
    if (found.length && !found.includes(tensor)) choose(found[0]);
  };
  document.addEventListener("tensor", ({ detail }) => {
    const wanted = tensors.find((each) => each.name === detail);
    if (!wanted) return;
    choose(wanted);
    figure.scrollIntoView();
  });
  fillList();
  select(tensors[first]);
  return draw;
}
