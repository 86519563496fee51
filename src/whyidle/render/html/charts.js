// Draws the data that the page holds: the charts that share the time axis, and the heat map.

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const shown = (value) => value == null ? "–" : value.toLocaleString("en", {maximumFractionDigits: value < 10 ? 2 : 1});
const LINE_COLOURS = ["forward", "input", "optimizer", "h2d", "backward", "residual", "collective", "other"];
const EVENT_SIGNS = {"warm-up": "▼", checkpoint: "■", validation: "●"};
const paths = uPlot.paths.stepped({align: 1});

let data, course, originS, endS, plots = [];

function clock(timeS, spacingS = 0.01) {
  if (data.is_by_share) return `${+timeS.toFixed(1)}%`;
  if (endS < 2) return `${+(1000 * timeS).toFixed(3)} ms`;
  if (timeS > 0 && spacingS >= 60) {
    const minutes = Math.round(timeS / 60);
    return minutes < 120 ? `${minutes} min` : `${Math.floor(minutes / 60)}h${String(minutes % 60).padStart(2, "0")}`;
  }
  return `${+timeS.toFixed(3)} s`;
}

function addPlot(title, height, times, series, values, options = {}) {
  const holder = document.getElementById("timeline");
  const axis = {stroke: () => colour("muted"), grid: {stroke: () => colour("line"), width: 1}, ticks: {show: false}};
  const incrs = [1e-6, 1e-5, 1e-4, 5e-4, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400, 604800];
  const follow = (plot, key) => {
    const {min, max} = plot.scales.x;
    for (const other of key == "x" ? plots : []) {
      if (other.scales.x.min != min || other.scales.x.max != max) other.setScale("x", {min, max});
    }
  };
  const plot = new uPlot({
    title, height, width: holder.clientWidth, padding: [options.draw ? 16 : 8, 16, 0, 0],
    scales: {
      // With no zoom, a chart's own span gives way to that of the whole run.
      x: {time: false, range: (self, min, max) => min == self.data[0][0] && max == self.data[0].at(-1) ? [0, endS] : [min, max]},
      y: {range: (self, min, max) => [0, options.top?.(self) ?? (max * 1.05 || 1)]},
    },
    axes: [
      {...axis, size: 28, space: 70, incrs, values: (self, ticks, index, space, spacingS) => ticks.map((s) => clock(s, spacingS))},
      {...axis, size: 52},
    ],
    cursor: {sync: {key: "time"}, y: false, points: {show: false}},
    series: [{label: "at", value: options.place ?? ((self, s) => s == null ? "–" : clock(s))}, ...series],
    hooks: {setScale: [follow], draw: options.draw ? [options.draw] : []},
  }, [times.map((s) => s - originS), ...values], holder);
  plots.push(plot);
}

function drawEvents(plot) {
  const {ctx, bbox} = plot;
  ctx.save();
  Object.assign(ctx, {fillStyle: colour("text"), font: `${9 * devicePixelRatio}px sans-serif`, textAlign: "center", textBaseline: "bottom"});
  for (const [name, points] of Object.entries(course.events)) {
    for (const point of points) {
      const x = plot.valToPos((plot.data[0][point] + plot.data[0][point + 1]) / 2, "x", true);
      if (x >= bbox.left && x <= bbox.left + bbox.width) ctx.fillText(EVENT_SIGNS[name], x, bbox.top - 2);
    }
  }
  ctx.restore();
}

// Each layer is a label, its values and its colour. The top one is painted first.
function stacked(layers) {
  const series = [], values = [];
  for (const [label, own, name] of layers) {
    values.unshift(own.map((value, index) => value + (values[0]?.[index] ?? 0)));
    series.unshift({
      label, paths, width: 0, fill: () => colour(name), stroke: () => colour(name), points: {show: false},
      value: (self, top, number, index) => index == null ? "–" : shown(own[index]),
    });
  }
  return [series, values];
}

function addSteps() {
  const count = course.slowest_ms.length, last = (index) => Math.min(index, count - 1);
  const closed = (values) => [...values, values.at(-1)];
  const [series, values] = stacked(Object.entries(course.phases_ms).map(([name, times]) => [name, closed(times), name]));
  if (course.first_steps.at(-1) - course.first_steps[0] > count) {
    values.push(closed(course.slowest_ms));
    series.push({label: "slowest", paths, stroke: () => colour("text"), width: 1, points: {show: false}, value: (self, ms) => shown(ms)});
  }
  const place = (self, timeS, number, index) => {
    if (index == null) return "–";
    const [first, next] = course.first_steps.slice(last(index));
    const events = Object.keys(course.events).filter((name) => course.events[name].includes(last(index)));
    return [next > first + 1 ? `steps ${first}–${next - 1}` : `step ${first}`, ...events].join(", ");
  };
  // Warm-up and stalls run off the top, or they would flatten all the others.
  const top = (self) => {
    const {min, max} = self.scales.x, warm = (course.events["warm-up"] ?? []).length;
    const isSeen = (index) => index >= warm && self.data[0][index + 1] >= min && self.data[0][index] <= max;
    const seen = Float64Array.from(course.slowest_ms.filter((ms, index) => isSeen(index))).sort();
    return Math.min(1.05 * seen.at(-1), 5 * seen[seen.length >> 1]) || null;
  };
  const signs = Object.keys(course.events).map((name) => `\u2003${EVENT_SIGNS[name]} ${name}`).join("");
  addPlot(`Step time, ms${signs}`, 250, course.unix_s, series, values, {place, top, draw: drawEvents});
}

function addReadings({title, unix_s, lines, layers}) {
  if (layers) return addPlot(title, 200, unix_s, ...stacked(layers), {top: () => 100});
  const colourOf = (label, index) => data.is_by_share ? (label.startsWith("before") ? "input" : "backward") : LINE_COLOURS[index];
  const series = Object.keys(lines).map((label, index) => ({
    label, stroke: () => colour(colourOf(label, index)), width: 1.5, spanGaps: true, points: {show: false}, value: (self, value) => shown(value),
  }));
  addPlot(title, data.is_by_share ? 200 : 120, unix_s, series, Object.values(lines), {top: () => title.endsWith("%") ? 102 : null});
}

function addHeat({rows, own_ms}) {
  const [labels, canvas, readout] = ["div", "canvas", "p"].map((name) => document.createElement(name));
  for (const row of rows.length <= 16 ? rows : [rows[0], rows.at(-1)]) {
    labels.append(Object.assign(document.createElement("span"), {textContent: row}));
  }
  Object.assign(canvas, {width: own_ms[0].length, height: rows.length});
  canvas.style.height = `${Math.min(18 * rows.length, 384)}px`;
  // The longest hundredth share the strongest colour, so that one stall does not wash out the rest.
  const sorted = Float64Array.from(own_ms.flat()).sort();
  const longestMs = sorted[Math.floor(0.99 * (sorted.length - 1))] || 1, ctx = canvas.getContext("2d");
  ctx.fillStyle = colour("residual");
  own_ms.forEach((times, row) => times.forEach((ms, column) => {
    ctx.globalAlpha = Math.min(ms / longestMs, 1) ** 3;
    ctx.fillRect(column, row, 1, 1);
  }));
  Object.assign(readout, {className: "note", textContent: `From ${shown(sorted[0])} to ${shown(sorted.at(-1))} ms`});
  canvas.onpointermove = ({offsetX, offsetY}) => {
    const row = Math.floor(rows.length * offsetY / canvas.clientHeight);
    const ms = own_ms[row]?.[Math.floor(canvas.width * offsetX / canvas.clientWidth)];
    if (ms != null) readout.textContent = `${rows[row]}: ${shown(ms)} ms`;
  };
  document.getElementById("heat").append(labels, canvas, readout);
}

function draw() {
  plots.splice(0).forEach((plot) => plot.destroy());
  data = JSON.parse(document.getElementById("data").textContent);
  course = data.course;
  const allTimes = [course, ...data.readings].filter(Boolean).map((chart) => chart.unix_s);
  originS = Math.min(...allTimes.map((times) => times[0]));
  endS = Math.max(...allTimes.map((times) => times.at(-1))) - originS;
  if (course) addSteps();
  data.readings.forEach(addReadings);
  if (data.heat) addHeat(data.heat);
}

draw();
addEventListener("resize", () => plots.forEach((plot) => plot.setSize({width: plot.root.parentNode.clientWidth, height: plot.height})));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plots.forEach((plot) => plot.redraw()));
