// Each kind of chart takes its figure and its numbers, and returns the function that draws it.

/** Curves over the steps. One with a `trend` is drawn faintly behind that. */
function lines(figure, { curves, along, unit, log, marks }) {
  const target = element(figure, "div", { className: "plot" });
  if (log !== null) {
    const button = element(figure.firstChild, "button", { textContent: "log", ariaPressed: log });
    button.onclick = () => {
      button.ariaPressed = log = !log;
      draw();
    };
  }
  const steps = curves.flatMap((curve) => curve.steps).sort((a, b) => a - b);
  const bad = curves.flatMap((curve) => curve.steps.filter((_, i) => !Number.isFinite(curve.values[i])));
  const hovertemplate = `%{y:.4~g}${unit}`;

  function traces({ name, steps, values, trend }, number) {
    const color = colour(number);
    const shared = { name: shortened(name, 40), legendgroup: String(number), hovertemplate };
    const mode = values.filter(Number.isFinite).length <= 40 ? "lines+markers" : "lines";
    const all = { ...shared, x: steps, y: values, mode, line: { color, width: 1.8 }, marker: { size: 5 } };
    if (!trend) return [all];
    return [
      { ...all, mode: "lines", opacity: 0.45, line: { color, width: 1 }, showlegend: false },
      {
        ...shared,
        x: trend[0],
        y: trend[1],
        mode: "lines",
        line: { color, width: 2 },
        hoverinfo: "skip",
        hovertemplate: null,
      },
    ];
  }

  function draw() {
    return plot(target, [...curves.flatMap(traces), ...(bad.length ? [notFinite(bad)] : [])], {
      xaxis: stepAxis(along, steps),
      yaxis: log
        ? logAxis(
            curves.flatMap((curve) => [...curve.values]),
            unit,
          )
        : axis({ ticksuffix: unit, nticks: 6, rangemode: unit ? "tozero" : "normal" }),
      showlegend: curves.length > 1 || bad.length > 0,
      ...TOP_EDGE(),
      ...marked(marks, [steps[0], steps.at(-1)]),
    });
  }
  return draw;
}

function phaseColour(number) {
  return number === null ? styled("muted") : colour(number);
}

/** Phases on top of one another, over the steps. */
function stack(figure, { steps, phases, along, unit, top, marks }) {
  const target = element(figure, "div", { className: "plot" });
  const trace = ({ name, values, shade }) => ({
    x: steps,
    y: values,
    name: shortened(name, 24),
    stackgroup: "step",
    mode: "lines",
    hovertemplate: `%{y:.3~g}${unit}`,
    line: { width: 0, color: phaseColour(shade) },
    fillcolor: phaseColour(shade),
  });
  return () =>
    plot(target, phases.map(trace), {
      xaxis: stepAxis(along, steps),
      yaxis: axis({ ticksuffix: unit, range: [0, top] }),
      showlegend: true,
      ...marked(marks, [steps[0], steps.at(-1)]),
    });
}

/** Phases on top of one another, in a bar for each name. */
function bars(figure, { names, phases, unit }) {
  const target = element(figure, "div", {
    className: "plot",
    style: `height: ${Math.min(32 * names.length + 100, 480)}px`,
  });
  const rows = names.map((_, row) => row);
  const trace = ({ name, values, shade }) => ({
    type: "bar",
    orientation: "h",
    y: rows,
    x: values,
    name: shortened(name, 24),
    marker: { color: phaseColour(shade) },
    customdata: names.map(asText),
    hovertemplate: `%{customdata}: %{x:.3~g}${unit}`,
  });
  return () =>
    plot(target, phases.map(trace), {
      barmode: "stack",
      bargap: rows.length > 40 ? 0 : 0.35,
      hovermode: "closest",
      showlegend: true,
      xaxis: axis({ ticksuffix: unit }),
      yaxis: namedRows(names, Math.ceil(rows.length / 20), 24),
    });
}

/** A row for each layer and a column for each stretch of steps. A cell is negative where nothing was seen. */
function heat(figure, { names, tensors, steps, cells, along, centre }) {
  const height = Math.min(Math.max(18 * names.length + 90, 190), 640);
  const target = element(figure, "div", { className: "plot", style: `height: ${height}px` });
  const grid = (cell) =>
    names.map((_, row) => steps.map((_, column) => cell(cells[row * steps.length + column], row, column)));
  const shown = (size) => size > 0 && Number.isFinite(size);
  const powers = cells.filter(shown).map(Math.log10).sort();
  // The few extremes, such as the step before an overflow, would leave all else one colour.
  const [low, high] = [0.01, 0.99].map((share) => powers[Math.round(share * (powers.length - 1))] ?? 0);
  const [zmin, zmax] =
    centre === null
      ? [Math.floor(low), Math.max(Math.ceil(high), Math.floor(low) + 1)]
      : [centre - 3, centre + 3];
  const [labels, places] = [names.map(asText), steps.map((step) => step.toLocaleString("en"))];
  const text = grid(
    (size, row, column) => `${labels[row]}<br>${formatted(size)} around step ${places[column]}`,
  );
  const borders = [
    steps[0] - 0.5,
    ...steps.map((step, i) => (step + (steps[i + 1] ?? 2 * step - (steps[i - 1] ?? step - 1))) / 2),
  ];
  const every = Math.ceil((16 * names.length) / (height - 70));
  const stride = Math.ceil((zmax - zmin) / 6);
  const decades = Array.from({ length: Math.floor((zmax - zmin) / stride) + 1 }, (_, i) => zmin + i * stride);

  return async () => {
    const shared = {
      type: "heatmap",
      x: borders,
      text,
      hoverongaps: false,
      hovertemplate: "%{text}<extra></extra>",
    };
    const flat = (color, test) =>
      cells.some(test)
        ? [
            {
              ...shared,
              z: grid((size) => (test(size) ? 1 : null)),
              colorscale: [
                [0, color],
                [1, color],
              ],
              showscale: false,
            },
          ]
        : [];
    const sizes = {
      ...shared,
      zmin,
      zmax,
      z: grid((size) => (shown(size) ? Math.log10(size) : null)),
      colorscale:
        centre === null
          ? "Viridis"
          : [
              [0, colour(0)],
              [0.5, isDark() ? "#2c323c" : "#eef0f2"],
              [1, colour(1)],
            ],
      colorbar: {
        thickness: 10,
        outlinewidth: 0,
        xpad: 4,
        tickvals: decades,
        ticktext: decades.map((power) => `1e${power}`),
      },
    };
    const letters = Math.min(Math.floor(target.clientWidth / 20), 44);
    await plot(
      target,
      [
        sizes,
        ...flat("#8b93a0", (size) => size === 0),
        ...flat(styled("bad"), (size) => !Number.isFinite(size)),
      ],
      { hovermode: "closest", xaxis: stepAxis(along, steps), yaxis: namedRows(names, every, letters) },
    );
    target.removeAllListeners("plotly_click");
    target.on("plotly_click", ({ points }) => showTensor(tensors[points[0].y]));
  };
}

/** A box for each name. Its quantiles are 5%, 25%, the median, 75%, 95%, 99% and the greatest. */
function spreads(figure, { names, quantiles, unit }) {
  const target = element(figure, "div", { className: "plot", style: `height: ${30 * names.length + 90}px` });
  const y = names.map((_, row) => row);
  const [lowerfence, q1, median, q3, upperfence, p99, most] = quantiles[0].map((_, i) =>
    quantiles.map((row) => row[i]),
  );
  const dots = (name, x, symbol, color) => ({
    name,
    x,
    y,
    mode: "markers",
    marker: { symbol, color, size: 8 },
    hovertemplate: `%{x:.3~g}${unit}`,
  });
  const boxes = {
    type: "box",
    orientation: "h",
    y,
    lowerfence,
    q1,
    median,
    q3,
    upperfence,
    showlegend: false,
    hoverinfo: "skip",
  };
  return () =>
    plot(
      target,
      [
        { ...boxes, line: { color: colour(0), width: 1.5 } },
        dots("p99", p99, "diamond", colour(1)),
        dots("slowest", most, "circle-open", styled("muted")),
      ],
      {
        hovermode: "closest",
        xaxis: logAxis(quantiles.flat(), unit),
        yaxis: namedRows(names, 1, Math.floor(target.clientWidth / 20)),
      },
    );
}
