// What all charts share: their numbers, their colours, and plotly's settings.

const ARRAYS = { float64: Float64Array, float32: Float32Array, uint8: Uint8Array };
const COLOURS = {
  light: ["#2563c9", "#e07b12", "#1b9468", "#8a55c9", "#c9477f", "#1597b5", "#8f8420", "#8d5c46"],
  dark: ["#6ea8ff", "#f5a04a", "#45c495", "#b28cf0", "#ec7fb0", "#4cc3de", "#c9bd55", "#c4937c"],
};
const CONFIG = { responsive: true, displayModeBar: false, typesetMath: false, showTips: false };

function numbersOf(figure) {
  return JSON.parse(figure.querySelector("script").textContent, (_, value) =>
    value?.base64 === undefined ? value : arrayOf(value),
  );
}

function arrayOf({ dtype, base64 }) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new ARRAYS[dtype](bytes.buffer);
}

/** plotly reads tags in its labels, and makes links of some. */
function asText(name) {
  return name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** The end of a name tells most. */
function shortened(name, most) {
  const letters = [...name];
  return asText(letters.length > most ? `…${letters.slice(1 - most).join("")}` : name);
}

function formatted(value) {
  if (!Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

function element(parent, name, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(name), properties));
}

function isDark() {
  const chosen = document.documentElement.dataset.theme;
  return chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

function colour(number) {
  const colours = COLOURS[isDark() ? "dark" : "light"];
  return colours[number % colours.length];
}

/** One of the style sheet's colours. */
function styled(name) {
  const probe = element(document.body, "i", { style: `color: var(--${name})` });
  const value = getComputedStyle(probe).color;
  probe.remove();
  return value;
}

function axis(settings) {
  const line = styled("line");
  return {
    gridcolor: line,
    linecolor: line,
    zeroline: false,
    automargin: true,
    exponentformat: "e",
    ...settings,
  };
}

/** plotly labels 2 and 5 between the powers of ten, which is too many over a wide range. */
function logAxis(values, unit) {
  const powers = values
    .filter((value) => value > 0 && Number.isFinite(value))
    .map(Math.log10)
    .sort((a, b) => a - b);
  const decades = powers.at(-1) - powers[0];
  return axis({
    type: "log",
    ticksuffix: unit,
    minorloglabels: "complete",
    dtick: decades > 2.2 ? Math.ceil(decades / 6) : undefined,
  });
}

function stepAxis(title, steps) {
  const few = steps.at(-1) - steps[0] < 8;
  const ticks = {
    exponentformat: "none",
    separatethousands: true,
    hoverformat: ",d",
    dtick: few ? 1 : undefined,
  };
  return axis({ title: { text: asText(title), standoff: 6 }, showgrid: false, showline: true, ...ticks });
}

/** Rows go by number, since plotly would take a name for a date or a number if it looked like one. */
function namedRows(names, every, letters) {
  const tickvals = names.map((_, row) => row).filter((row) => row % every === 0);
  const ticktext = tickvals.map((row) => shortened(names[row], letters));
  return axis({
    tickvals,
    ticktext,
    ticks: "",
    ticklabelstandoff: 6,
    showgrid: false,
    range: [names.length - 0.5, -0.5],
  });
}

/** A line down the chart at each step where a finding begins. */
function marked(marks, [first, last]) {
  const color = styled("bad");
  const shown = marks.filter(([step]) => first <= step && step <= last);
  return {
    shapes: shown.map(([x]) => ({
      type: "line",
      layer: "below",
      opacity: 0.7,
      x0: x,
      x1: x,
      yref: "paper",
      y0: 0,
      y1: 1,
      line: { color, width: 1, dash: "dot" },
    })),
    annotations: shown.map(([x, rule], row) => ({
      x,
      yref: "paper",
      y: 1,
      yanchor: "top",
      yshift: -17 * row - 10,
      xanchor: x > (first + last) / 2 ? "right" : "left",
      text: asText(rule),
      showarrow: false,
      font: { color, size: 11 },
      bgcolor: styled("card"),
      opacity: 0.9,
    })),
  };
}

/** Crosses along the top, where no line can be drawn. They need `TOP_EDGE` in the layout. */
function notFinite(steps) {
  return {
    x: steps,
    y: steps.map(() => 0.97),
    yaxis: "y2",
    mode: "markers",
    name: "NaN or Inf",
    cliponaxis: false,
    marker: { symbol: "x-thin", size: 6, line: { color: styled("bad"), width: 1.5 } },
    hovertemplate: "NaN or Inf<extra></extra>",
  };
}
const TOP_EDGE = () => ({ yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } });

function plot(target, traces, layout) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: styled("muted") };
  const shared = {
    font,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 44, r: 12, t: 10, b: 36 },
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", traceorder: "normal" },
    hovermode: "x unified",
    hoverlabel: {
      bgcolor: styled("card"),
      bordercolor: styled("line"),
      font: { ...font, color: styled("text") },
      namelength: -1,
    },
    // A finger should scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  return Plotly.react(target, traces, { ...shared, ...layout }, CONFIG);
}
