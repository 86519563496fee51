// Draws the JSON from chart_data.py: the charts that share the time axis, and the heat map.

// A colour is named after the phase that has it in page.css.
const LINE_COLOURS = ["forward", "input", "optimizer", "h2d", "backward", "residual", "collective", "other"];
const EVENT_SIGNS = {"warm-up": "▼", checkpoint: "■", validation: "●"};
const TICK_SPACINGS_S = [
  1e-6, 1e-5, 1e-4, 5e-4, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5,
  1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400, 604800,
];
const MOST_ROW_LABELS = 16;
const NO_VALUE = "–";
const STEPPED = uPlot.paths.stepped({align: 1});

// draw() sets these, each time that the page gets new data.
let data;
let stepChart;
let originS;  // The Unix time at which the x axis starts.
let endS;
const plots = [];

function colour(name) {
  return getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
}

function formatValue(value) {
  if (value == null) return NO_VALUE;
  return value.toLocaleString("en", {maximumFractionDigits: value < 10 ? 2 : 1});
}

function formatTime(timeS, tickSpacingS = 0.01) {
  if (timeS == null) return NO_VALUE;
  if (data.is_comparison) return `${+timeS.toFixed(1)}%`;
  if (endS < 2) return `${+(1000 * timeS).toFixed(3)} ms`;
  if (timeS <= 0 || tickSpacingS < 60) return `${+timeS.toFixed(3)} s`;
  const minutes = Math.round(timeS / 60);
  if (minutes < 120) return `${minutes} min`;
  return `${Math.floor(minutes / 60)}h${String(minutes % 60).padStart(2, "0")}`;
}

// A chart that is not zoomed spans the whole run, even where its own data is shorter.
function timeRange(plot, min, max) {
  const times = plot.data[0];
  if (min == times[0] && max == times.at(-1)) return [0, endS];
  return [min, max];
}

function zoomAllAlike(plot, axis) {
  if (axis != "x") return;
  const {min, max} = plot.scales.x;
  for (const other of plots) {
    if (other.scales.x.min != min || other.scales.x.max != max) other.setScale("x", {min, max});
  }
}

// The options are functions: `top` gives the y axis's end, `position` the legend's first entry,
// and `draw` paints above the plot.
function addPlot(title, height, unixS, series, values, options = {}) {
  const container = document.getElementById("timeline");
  const axis = {stroke: () => colour("muted"), grid: {stroke: () => colour("line"), width: 1}, ticks: {show: false}};
  const tickLabels = (plot, ticks, index, space, spacingS) => ticks.map((timeS) => formatTime(timeS, spacingS));
  const settings = {
    title,
    height,
    width: container.clientWidth,
    padding: [options.draw ? 16 : 8, 16, 0, 0],
    scales: {
      x: {time: false, range: timeRange},
      y: {range: (plot, min, max) => [0, options.top?.(plot) ?? (max * 1.05 || 1)]},
    },
    axes: [
      {...axis, size: 28, space: 70, incrs: TICK_SPACINGS_S, values: tickLabels},
      {...axis, size: 52},
    ],
    cursor: {sync: {key: "time"}, y: false, points: {show: false}},
    series: [{label: "at", value: options.position ?? ((plot, timeS) => formatTime(timeS))}, ...series],
    hooks: {setScale: [zoomAllAlike], draw: options.draw ? [options.draw] : []},
  };
  plots.push(new uPlot(settings, [unixS.map((timeS) => timeS - originS), ...values], container));
}

function lineSeries(label, colourName, settings) {
  return {label, stroke: () => colour(colourName), points: {show: false}, value: (plot, value) => formatValue(value), ...settings};
}

// Returns uPlot's series and values for stacked layers, each a label, its values and its colour.
// The values are running sums, and the highest is painted first.
function stack(layers) {
  const series = [];
  const values = [];
  for (const [label, layerValues, colourName] of layers) {
    values.unshift(layerValues.map((value, point) => value + (values[0]?.[point] ?? 0)));
    series.unshift(lineSeries(label, colourName, {
      paths: STEPPED,
      width: 0,
      fill: () => colour(colourName),
      value: (plot, sum, seriesIndex, point) => formatValue(layerValues[point]),
    }));
  }
  return [series, values];
}

function drawEventSigns(plot) {
  const {ctx, bbox} = plot;
  const times = plot.data[0];
  ctx.save();
  ctx.fillStyle = colour("text");
  ctx.font = `${9 * devicePixelRatio}px sans-serif`;
  ctx.textAlign = "center";
  ctx.textBaseline = "bottom";
  for (const [name, points] of Object.entries(stepChart.events)) {
    for (const point of points) {
      const x = plot.valToPos((times[point] + times[point + 1]) / 2, "x", true);
      if (x >= bbox.left && x <= bbox.left + bbox.width) ctx.fillText(EVENT_SIGNS[name], x, bbox.top - 2);
    }
  }
  ctx.restore();
}

// Names the steps under the pointer, and any events among them.
function describeSteps(plot, timeS, seriesIndex, index) {
  if (index == null) return NO_VALUE;
  const point = Math.min(index, stepChart.slowest_ms.length - 1);
  const [first, next] = stepChart.first_steps.slice(point);
  const steps = next > first + 1 ? `steps ${first}–${next - 1}` : `step ${first}`;
  const events = Object.keys(stepChart.events).filter((name) => stepChart.events[name].includes(point));
  return [steps, ...events].join(", ");
}

// Warm-up and stalls run off the top, or they would flatten all the other steps.
function stepAxisTopMs(plot) {
  const {min, max} = plot.scales.x;
  const times = plot.data[0];
  const warmupPoints = (stepChart.events["warm-up"] ?? []).length;
  const counts = (timeMs, point) => point >= warmupPoints && times[point + 1] >= min && times[point] <= max;
  const sortedMs = Float64Array.from(stepChart.slowest_ms.filter(counts)).sort();
  const medianMs = sortedMs[sortedMs.length >> 1];
  return Math.min(1.05 * sortedMs.at(-1), 5 * medianMs) || null;
}

function addStepChart() {
  // There is one more time than there are values: the end of the last step.
  const repeatLast = (values) => [...values, values.at(-1)];
  const layers = Object.entries(stepChart.phases_ms).map(([phase, timesMs]) => [stepChart.phase_labels[phase], repeatLast(timesMs), phase]);
  const [series, values] = stack(layers);
  const pointsAreMeans = stepChart.first_steps.at(-1) - stepChart.first_steps[0] > stepChart.slowest_ms.length;
  if (pointsAreMeans) {
    series.push(lineSeries("slowest", "text", {paths: STEPPED, width: 1}));
    values.push(repeatLast(stepChart.slowest_ms));
  }
  const key = Object.keys(stepChart.events).map((name) => `\u2003${EVENT_SIGNS[name]} ${name}`).join("");
  const options = {position: describeSteps, top: stepAxisTopMs, draw: drawEventSigns};
  addPlot(`Step time, ms${key}`, 250, stepChart.unix_s, series, values, options);
}

function lineColour(index, beforeCount) {
  if (!data.is_comparison) return LINE_COLOURS[index];
  return index < beforeCount ? "input" : "backward";
}

function addReadings({title, unix_s, lines, layers, is_pct, before_count}) {
  if (layers) {
    addPlot(title, 200, unix_s, ...stack(layers), {top: () => 100});
    return;
  }
  const series = Object.keys(lines).map((label, index) => lineSeries(label, lineColour(index, before_count), {width: 1.5, spanGaps: true}));
  const height = data.is_comparison ? 200 : 120;
  const options = is_pct ? {top: () => 102} : {};
  addPlot(title, height, unix_s, series, Object.values(lines), options);
}

function element(name, properties = {}) {
  return Object.assign(document.createElement(name), properties);
}

function addHeatMap({rows, own_ms}) {
  const labels = element("div");
  const labelledRows = rows.length <= MOST_ROW_LABELS ? rows : [rows[0], rows.at(-1)];
  labels.append(...labelledRows.map((row) => element("span", {textContent: row})));

  // The longest hundredth share the strongest colour, so that one stall does not wash out the rest.
  const sortedMs = Float64Array.from(own_ms.flat()).sort();
  const strongestMs = sortedMs[Math.floor(0.99 * (sortedMs.length - 1))] || 1;
  const canvas = element("canvas", {width: own_ms[0].length, height: rows.length});
  canvas.style.height = `${Math.min(18 * rows.length, 384)}px`;
  const ctx = canvas.getContext("2d");
  ctx.fillStyle = colour("residual");
  own_ms.forEach((timesMs, row) => timesMs.forEach((timeMs, column) => {
    ctx.globalAlpha = Math.min(timeMs / strongestMs, 1) ** 3;
    ctx.fillRect(column, row, 1, 1);
  }));

  const range = `From ${formatValue(sortedMs[0])} to ${formatValue(sortedMs.at(-1))} ms`;
  const readout = element("p", {className: "note", textContent: range});
  canvas.onpointermove = ({offsetX, offsetY}) => {
    const row = Math.floor(rows.length * offsetY / canvas.clientHeight);
    const timeMs = own_ms[row]?.[Math.floor(canvas.width * offsetX / canvas.clientWidth)];
    if (timeMs != null) readout.textContent = `${rows[row]}: ${formatValue(timeMs)} ms`;
  };
  document.getElementById("heat").append(labels, canvas, readout);
}

function draw() {
  plots.splice(0).forEach((plot) => plot.destroy());
  data = JSON.parse(document.getElementById("data").textContent);
  stepChart = data.step_chart;
  const allTimes = [stepChart, ...data.readings].filter(Boolean).map((chart) => chart.unix_s);
  originS = Math.min(...allTimes.map((times) => times[0]));
  endS = Math.max(...allTimes.map((times) => times.at(-1))) - originS;
  if (stepChart) addStepChart();
  data.readings.forEach(addReadings);
  if (data.heat) addHeatMap(data.heat);
}

draw();
addEventListener("resize", () => {
  for (const plot of plots) plot.setSize({width: plot.root.parentNode.clientWidth, height: plot.height});
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const plot of plots) plot.redraw();
});
