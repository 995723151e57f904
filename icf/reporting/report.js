// The URL fragment is the page's whole state. Every control changes it, and `render` draws the list, the chart and the
// table from it together, so they cannot disagree. Users' text is set only as text, or escaped where Plotly reads it.
"use strict";
const PAGE_SIZE = 20, ATTENTION_COUNT = 5;
const getElement = id => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
// A row is a total or a series.
const rows = data.rows, rowsByKey = new Map(rows.map(row => [row.key, row]));
const SERIES_LEVEL = data.levels.length - 1;
const isTotal = row => row?.level < SERIES_LEVEL;
const getColumns = row => data.levels[row.level].columns;
const grandTotal = rows.find(row => isTotal(row) && !getColumns(row).length);
const compareText = new Intl.Collator(undefined, {numeric: true}).compare;
const rowsByName = rows.toSorted((left, right) => compareText(left.name, right.name));
let view;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createTableRow(cellTag, cells) {
  return createElement("tr", {}, ...cells.map(cell => createElement(cellTag, {}, ...[cell].flat())));
}

const numberFormats = {};

function formatNumber(value, decimals, signDisplay = "negative") {
  if (value == null) return "";
  if (decimals > data.maxDecimals) {
    const digits = decimals + Math.floor(Math.log10(Math.abs(value)));
    return value.toExponential(Math.min(Math.max(digits, 0), data.maxDecimals));
  }
  const options = {minimumFractionDigits: decimals, maximumFractionDigits: decimals, signDisplay};
  return (numberFormats[decimals + signDisplay] ??= new Intl.NumberFormat("en", options)).format(value);
}

// All cells of a column have the same number of decimals.
function formatColumn(values, decimals) {
  const allIntegers = values.every(value => value == null || Number.isInteger(value));
  return values.map(value => formatNumber(value, allIntegers ? 0 : decimals));
}

// State

const readState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const formatFragment = state => "#" + new URLSearchParams(Object.entries(state).filter(([, value]) => value));

function navigate(fragment, {replace = false} = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", fragment);
  render();
}

const updateState = (changes, options) => navigate(formatFragment({...readState(), ...changes}), options);

const NO_SELECTION = {item: "", page: "", zoom: ""};
// Selecting a total drills down into it.
const getSelectionState = row => isTotal(row)
  ? {...NO_SELECTION, in: row === grandTotal ? "" : row.key, q: "", by: ""}
  : {...NO_SELECTION, item: row.key};

const isWithin = (row, total) => !total || getColumns(total).every(column => row.codes[column] === total.codes[column]);
const normalizeText = text => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const matchesExactly = (row, query) => row.name.toLowerCase() === query.trim().toLowerCase();
const negate = value => value == null ? null : -value;

// Rows are sorted by descending key, and then by name.
const SORT_KEYS = {
  "": row => Math.abs(row.value),
  rise: row => row.change,
  fall: row => negate(row.change),
  "rise-amount": row => row.difference,
  "fall-amount": row => negate(row.difference),
  error: row => row.error,
  moved: row => row.exampleEffect == null ? null : Math.abs(row.exampleEffect),
  name: () => 0,
};
const FILTERS = {
  "": () => true,
  attention: row => row.flags.length,
  untested: row => !isTotal(row) && !row.tested,
};

// Any state gives a valid view, whose selected row is one of the listed rows.
function resolveView(state) {
  const readChoice = (choices, name = "") => Object.hasOwn(choices, name) ? name : "";
  const order = readChoice(SORT_KEYS, state.order), filter = readChoice(FILTERS, state.show), query = state.q ?? "";
  const words = normalizeText(query).split(/\s+/).filter(Boolean);
  const item = rowsByKey.get(state.item), requestedScope = rowsByKey.get(state.in);
  const scope = isTotal(requestedScope) && (!item || isWithin(item, requestedScope)) ? requestedScope : grandTotal;
  const scopeColumns = scope ? getColumns(scope) : [];
  const sublevels = [...data.levels.keys()].filter(index => {
    const {columns} = data.levels[index];
    const isFiner = columns.length > scopeColumns.length && scopeColumns.every(column => columns.includes(column));
    return index === SERIES_LEVEL || isFiner;
  });
  const isSearching = words.length > 0, isFiltered = isSearching || filter !== "";
  const requestedLevel = sublevels.find(index => index === item?.level)
    ?? sublevels.find(index => data.levels[index].name === state.by);
  const level = isFiltered ? SERIES_LEVEL : requestedLevel ?? sublevels[0];

  // A search covers the whole table, totals too. Series that have no total, such as prices, are listed at the top level.
  const isCandidate = isSearching
    ? row => words.every(word => (row.searchText ??= normalizeText(row.labels.join(" "))).includes(word))
    : row => (row.level === level || (level === sublevels[0] && !row.additive)) && isWithin(row, scope);
  const getSortKey = filter === "attention" && !order ? row => row.priority : SORT_KEYS[order];
  const matches = rowsByName.filter(row => isCandidate(row) && FILTERS[filter](row))
    .sort((left, right) => (getSortKey(right) ?? -Infinity) - (getSortKey(left) ?? -Infinity) || 0);
  const exactIndex = matches.findIndex(row => matchesExactly(row, query));
  if (exactIndex > 0) matches.unshift(...matches.splice(exactIndex, 1));

  const pageCount = Math.max(Math.ceil(matches.length / PAGE_SIZE), 1);
  const page = matches.includes(item)
    ? Math.floor(matches.indexOf(item) / PAGE_SIZE)
    : Math.min(Math.max(parseInt(state.page) || 1, 1), pageCount) - 1;
  const pinned = isFiltered ? undefined : scope;
  const listed = [...(pinned ? [pinned] : []), ...matches.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)];
  return {
    order, filter, query, scope, sublevels, level, isSearching, isFiltered, matches, page, pageCount, pinned, listed,
    selected: listed.includes(item) ? item : listed[0],
    unknownKey: [state.item, state.in].find(key => key && !rowsByKey.has(key)),
    zoom: state.zoom,
    showsEveryQuantile: Boolean(state.every),
  };
}

// A search clears the filter, which would hide matches, and keeps the selection until a whole name is typed.
function applySearch(query) {
  const isDeleting = view.query.startsWith(query);
  const row = isDeleting ? view.selected : rows.find(row => matchesExactly(row, query));
  updateState({q: query, show: "", page: "", zoom: "", ...(row && {item: row.key})}, {replace: true});
}

// The list

const createLink = (text, state) => createElement("a", {href: formatFragment(state), textContent: text});
const createCaption = (text, className = "note") => createElement("small", {className}, text);

// Rendering replaces the clicked link, so `onNavigated` must put the focus somewhere.
function handleLinks(container, onNavigated) {
  container.onclick = event => {
    const link = event.target.closest("a") ?? event.target.closest("tr")?.querySelector("a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigate(link.getAttribute("href"));
    onNavigated(link);
  };
}

const focusSelectedRow = () => getElement("list").querySelector(".selected a")?.focus({preventScroll: true});

function scrollToChart() {
  const {top, bottom} = getElement("chart").getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) getElement("detail").scrollIntoView();
}

function renderBreadcrumbs({scope, isSearching, order}) {
  const isAncestor = row => isTotal(row) && row !== grandTotal && isWithin(scope, row)
    && getColumns(row).every((column, index) => getColumns(scope)[index] === column);
  const ancestors = scope && !isSearching ? rows.filter(isAncestor) : [];
  getElement("breadcrumbs").replaceChildren(
    createLink("All series", {order}),
    ...ancestors.map(row => createLink(row.labels.at(-1), {order, ...getSelectionState(row)})),
  );
}

// One number of decimals for the page: enough for three digits of its smallest value.
function getListDecimals(listed) {
  const getDecimals = row => row.value ? Math.min(row.decimals, 2 - Math.floor(Math.log10(Math.abs(row.value)))) : 0;
  return Math.max(0, ...listed.map(getDecimals).filter(decimals => decimals <= data.maxDecimals));
}

function renderList({listed, selected, pinned, order}) {
  const hadFocus = getElement("list").contains(document.activeElement), pageDecimals = getListDecimals(listed);
  getElement("list").replaceChildren(...listed.map(row => {
    const decimals = row.decimals > data.maxDecimals ? row.decimals : pageDecimals;
    const name = [createLink(row.name, {...readState(), ...getSelectionState(row)})];
    name[0].ariaCurrent = row === selected ? "true" : null;
    if (isTotal(row)) name.push(createCaption(`${formatNumber(row.seriesCount, 0)} series`));
    if (row.flags.length) name.push(createCaption(row.flags.join(". "), "flag"));
    const value = [formatNumber(row.value, decimals)];
    if (!row.additive && data.valueName !== "Average") value.push(createCaption("average"));
    if (order === "moved") value.push(createCaption(`${formatNumber(row.exampleEffect, decimals, "exceptZero")} by examples`));
    const cells = [name, value];
    if (data.comparison) cells.push([row.changeText, createCaption(formatNumber(row.difference, decimals, "exceptZero"))]);
    if (data.tested) cells.push(row.partlyTested ? [row.errorText, createCaption("partly tested")] : row.errorText);
    const tableRow = createTableRow("td", cells);
    tableRow.classList.toggle("selected", row === selected);
    tableRow.classList.toggle("pinned", row === pinned);
    return tableRow;
  }));
  if (hadFocus) focusSelectedRow();
}

function renderControls({matches, page, pageCount, sublevels, level, isFiltered, query, order, filter}) {
  getElement("search").value = query;
  getElement("order").value = order;
  getElement("show").value = filter;
  const levelOptions = sublevels.map(index => new Option(data.levels[index].name, undefined, false, index === level));
  getElement("level").replaceChildren(...levelOptions);
  getElement("level").parentElement.hidden = isFiltered || sublevels.length === 1;

  const filterName = filter && getElement("show").selectedOptions[0]?.text;
  const range = `${page * PAGE_SIZE + 1} to ${Math.min((page + 1) * PAGE_SIZE, matches.length)} of ${matches.length}`;
  getElement("count").textContent = (matches.length ? range : "No match") + (filterName ? ` under “${filterName}”` : "");
  getElement("count").dataset.query = query;  // for print, which has no search box
  getElement("pages").hidden = pageCount === 1;
  getElement("back").disabled = page === 0;
  getElement("next").disabled = page === pageCount - 1;
}

function renderAttention() {
  const flagged = resolveView({show: "attention"}).matches;
  getElement("attention").hidden = !flagged.length || rows.length === 1;
  getElement("attention").querySelector("ul").append(...flagged.slice(0, ATTENTION_COUNT).map(row =>
    createElement("li", {}, createLink(row.name, {item: row.key}), `: ${row.flags.join(". ")}.`)));
  getElement("all-flagged").textContent = `See all ${formatNumber(flagged.length, 0)}`;
  getElement("all-flagged").hidden = flagged.length <= ATTENTION_COUNT;
}

// The selected row. Steps of the history count up to -1, and those of the forecast from 0.

const getTimeLabels = row => data.axes[row.axis].slice(-row.history.length - data.horizon);

function renderSteps({selected: row, showsEveryQuantile}) {
  const quantiles = row.quantiles?.map((values, index) => [data.quantileNames[index], values]) ?? [];
  const formatColumns = columns => columns.filter(([, values]) => values)
    .map(([name, values]) => [name, formatColumn(values, row.decimals)]);
  const columns = [
    [data.timeName, getTimeLabels(row).slice(-data.horizon)],
    ...formatColumns([
      ["Mean", row.mean],
      ["Median", row.median],
      ...(showsEveryQuantile || quantiles.length <= 3 ? quantiles : [quantiles[0], quantiles.at(-1)]),
    ]),
    ...row.plan,
    ...formatColumns([[data.comparison, row.previous], ["Mean without examples", row.zeroShot]]),
  ];
  getElement("every").parentElement.hidden = quantiles.length <= 3;
  getElement("every").checked = showsEveryQuantile;
  getElement("columns").replaceChildren(createTableRow("th", columns.map(([name]) => name)));
  getElement("steps").replaceChildren(...row.mean.map((_, step) =>
    createTableRow("td", columns.map(([, cells]) => cells[step]))));
}

function buildCurves(row) {
  const quantiles = row.quantiles ?? [], names = data.quantileNames;
  const quantileCurves = data.band && quantiles.length
    ? [
      {name: names[0], values: quantiles[0], color: "band", isBandEdge: true},
      {name: names.at(-1), values: quantiles.at(-1), color: "band", isBandEdge: true, bandName: data.band},
    ]
    : quantiles.map((values, index) => ({name: names[index], values, color: "forecast", dash: "dot"}));
  const plannedMeans = row.plannedSteps?.map((isPlanned, step) => isPlanned ? row.mean[step] : null);
  return [
    {name: "History", values: row.history, color: "text", isPast: true},
    {name: "History, some series missing", values: row.partialHistory, color: "text", dash: "dot", isPast: true},
    ...quantileCurves,
    {name: data.comparison, values: row.previous, color: "previous", dash: "dot"},
    {name: "Without examples", values: row.zeroShot, color: "zero-shot", dash: "dash"},
    {name: "Forecast (mean)", values: row.mean, color: "forecast", width: 2.5},
    {name: "Plan differs from usual", values: plannedMeans, color: "plan", isMarker: true},
  ].filter(({values}) => values?.some(value => value != null))
    .map(curve => ({...curve, firstStep: curve.isPast ? -row.history.length : 0}));
}

// The first and last visible step. By default the view reaches back to the last values, however old they are.
function getVisibleRange(row, zoom) {
  const historyLength = row.history.length, [first, last] = zoom?.split("_").map(Number) ?? [];
  if (first <= last && first < data.horizon && last >= -historyLength) {
    return {first: Math.max(first, -historyLength), last: Math.min(last, data.horizon - 1), isZoomed: true};
  }
  const lastIndex = row.history.findLastIndex((value, index) => (value ?? row.partialHistory?.[index]) != null);
  const trailingGap = historyLength - 1 - lastIndex;
  return {first: -Math.min(historyLength, data.visibleHistory + trailingGap), last: data.horizon - 1, isZoomed: false};
}

function buildTrace(curve, row, labels) {
  const {name, values, firstStep, dash, isBandEdge, isMarker, bandName, width = 1.5} = curve;
  const color = getThemeColor(curve.color), offset = row.history.length + firstStep;
  const trace = {name, x: labels.slice(offset, offset + values.length), y: values, hoverinfo: "skip"};
  if (isMarker) return {...trace, mode: "markers", marker: {color, size: 9, symbol: "diamond"}};
  // A value between two gaps is on no line segment, so it gets a marker.
  const isolated = values.map((value, index) => value != null && values[index - 1] == null && values[index + 1] == null);
  const errorBar = bandName && data.horizon === 1 && {
    array: [0], arrayminus: [values[0] - row.quantiles[0][0]], symmetric: false, color, thickness: 10, width: 0,
  };
  return {
    ...trace,
    mode: isolated.includes(true) && !isBandEdge ? "lines+markers" : "lines",
    marker: {size: isolated.map(isIsolated => isIsolated ? 6 : 0), opacity: 1},
    line: {color, width: isBandEdge ? 0 : width, dash, simplify: false},
    fill: bandName ? "tonexty" : "none", fillcolor: color,
    ...(errorBar && {error_y: errorBar}),
  };
}

const escapeMarkup = text => createElement("span", {}, text).innerHTML;

// An invisible trace with a point at every step holds all tooltips. The pointer then finds the nearest step from
// anywhere, and a tooltip never mixes the values of different steps.
function buildTooltipTrace(curves, row, labels, y) {
  const columns = [
    ...curves.filter(({isMarker}) => !isMarker).reverse()
      .map(({name, values, firstStep}) => [name, formatColumn(values, row.decimals), firstStep]),
    ...row.plan.map(([name, cells]) => [name, cells, 0]),
  ];
  const text = labels.map((_, index) => columns.flatMap(([name, cells, firstStep]) => {
    const cell = cells[index - row.history.length - firstStep];
    return cell ? escapeMarkup(`${name}: ${cell}`) : [];
  }).join("<br>") || "No value");
  return {x: labels, y: labels.map(() => y), text, hovertemplate: "%{text}<extra></extra>", mode: "lines", line: {width: 0}};
}

// The indices of the labelled steps: evenly spaced from the forecast's start, and only where the label fits.
function getTickIndices(labels, {first, last}, historyLength, chartWidth) {
  const labelWidth = 7.5 * labels.at(-1).length, stepWidth = (chartWidth - 90) / (last - first + 1);
  const minInterval = (labelWidth + 30) / stepWidth, maxInterval = data.tickIntervals.at(-1);
  const interval = data.tickIntervals.find(steps => steps >= minInterval) ?? maxInterval * Math.ceil(minInterval / maxInterval);
  const inset = Math.max((labelWidth / 2 - 10) / stepWidth - 0.5, 0);
  const indices = [...labels.keys()].filter(index => {
    const step = index - historyLength;
    return step % interval === 0 && step >= first + inset && step <= last - inset;
  });
  return indices.length ? indices : [historyLength + Math.round((first + last) / 2)];
}

// Plotly's own abbreviations would read "20n" for tiny values, and "1B" at every tick of a high, steady level.
function getTickFormat(low, high) {
  const magnitude = Math.max(Math.abs(low), Math.abs(high));
  if (magnitude >= 1e15 || (magnitude > 0 && magnitude < 1e-5)) return {exponentformat: "e"};
  return {exponentformat: magnitude >= 1e7 && high - low > magnitude / 100 ? "B" : "none", separatethousands: true};
}

function getValueRange(curves, {first, last}) {
  const visible = curves.flatMap(({values, firstStep}) =>
    values.filter((value, index) => value != null && first <= firstStep + index && firstStep + index <= last));
  return visible.length ? [Math.min(...visible), Math.max(...visible)] : [0, 1];
}

// Print uses the light theme, also when the screen that the chart is drawn on is dark.
function getThemeColor(name) {
  const isPrinting = document.body.classList.contains("printing");
  const style = isPrinting ? document.styleSheets[0].cssRules[0].style : getComputedStyle(document.body);
  return style.getPropertyValue(`--${name}`);
}

function renderChart({selected: row, zoom}) {
  const chart = getElement("chart"), labels = getTimeLabels(row), curves = buildCurves(row);
  const historyLength = row.history.length, range = getVisibleRange(row, zoom), [low, high] = getValueRange(curves, range);
  const padding = (high - low) / 20 || Math.abs(high) / 10 || 1, borderColor = getThemeColor("border");
  const traces = [
    ...curves.map(curve => buildTrace(curve, row, labels)),
    buildTooltipTrace(curves, row, labels, (low + high) / 2),
  ];
  const tickIndices = getTickIndices(labels, range, historyLength, chart.clientWidth);
  Plotly.react(chart, traces, {
    width: chart.clientWidth, height: chart.clientHeight, margin: {l: 10, r: 10, t: 10, b: 28},
    paper_bgcolor: getThemeColor("background"), plot_bgcolor: getThemeColor("background"),
    font: {color: getThemeColor("muted"), family: "system-ui, sans-serif"},
    showlegend: false, hovermode: "x unified", hoverdistance: -1,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    hoverlabel: {bgcolor: getThemeColor("card"), bordercolor: borderColor, font: {color: getThemeColor("text")}},
    xaxis: {
      type: "category", categoryorder: "array", categoryarray: labels,
      range: [historyLength + range.first - 0.5, historyLength + range.last + 0.5],
      tickvals: tickIndices, ticktext: tickIndices.map(index => labels[index]), tickangle: 0, ticks: "outside",
      showgrid: false, linecolor: borderColor, tickcolor: borderColor,
      spikecolor: getThemeColor("previous"), spikethickness: -2,
    },
    yaxis: {
      range: [low - padding, high + padding], fixedrange: true, automargin: true, zeroline: false, gridcolor: borderColor,
      ...getTickFormat(low, high),
    },
    shapes: [{
      type: "line", x0: historyLength - 0.5, x1: historyLength - 0.5, yref: "paper", y0: 0, y1: 1,
      line: {color: borderColor, width: 1.5},
    }],
  }, {displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false});

  const setZoom = steps => updateState({zoom: steps.join("_")}, {replace: true});
  chart.removeAllListeners("plotly_relayout");
  chart.on("plotly_relayout", update => {
    if ("xaxis.range[0]" in update) setZoom([0, 1].map(end => Math.round(update[`xaxis.range[${end}]`]) - historyLength));
  });
  getElement("zoom").hidden = !range.isZoomed && range.first === -historyLength;
  getElement("zoom").textContent = range.isZoomed ? "Reset view" : "More history";
  getElement("zoom").onclick = () => setZoom(range.isZoomed ? [] : [-historyLength, data.horizon - 1]);
  renderLegend(curves);
}

// Below the chart, where it wraps on a phone and covers nothing.
function renderLegend(curves) {
  const entries = curves.filter(({isBandEdge, bandName}) => !isBandEdge || bandName);
  getElement("legend").replaceChildren(...entries.map(({name, bandName, color, dash, isMarker}) => {
    const swatch = createElement("i", {className: isMarker ? "marker" : ""});
    const lineStyle = {dot: "dotted", dash: "dashed"}[dash] ?? "solid";
    swatch.style.borderTop = `${bandName || isMarker ? 8 : 2}px ${lineStyle} var(--${color})`;
    return createElement("li", {}, swatch, bandName ?? name);
  }));
}

// Phones hide scroll bars.
function renderScrollHints() {
  for (const box of document.querySelectorAll(".scroll")) {
    const overflows = [box.scrollWidth > box.clientWidth + 1 && "columns →", box.scrollHeight > box.clientHeight + 1 && "rows ↓"];
    const directions = overflows.filter(Boolean).join(" and ");
    box.previousElementSibling.textContent = directions && `Scroll for more ${directions}`;
  }
}

function renderDetail({selected: row}) {
  getElement("name").textContent = row.name;
  getElement("sentence").textContent = row.sentence;
  getElement("sentence").hidden = row === grandTotal || rows.length === 1;  // the outlook has the same sentence
  getElement("flags").textContent = row.flags.join(". ");
  getElement("record").textContent = row.backtestText;
  getElement("history-note").hidden = !row.partialHistory;
  getElement("copy").textContent = "Copy link";
  renderSteps(view);
  renderChart(view);
}

function render() {
  view = resolveView(readState());
  document.body.classList.toggle("searching", view.isSearching);
  getElement("notice").hidden = !view.unknownKey;
  getElement("notice").textContent = `This report has no series or total named “${view.unknownKey}”.`;
  renderBreadcrumbs(view);
  renderList(view);
  renderControls(view);
  getElement("detail").hidden = !view.selected;
  if (view.selected) renderDetail(view);
  renderScrollHints();
}

async function copyLink() {
  try {
    await navigator.clipboard.writeText(location.href);
    getElement("copy").textContent = "Copied";
  } catch {
    // A page on plain HTTP has no clipboard, and others may be denied it.
    prompt("The link to this view", location.href);
  }
}

function turnPage(offset) {
  updateState({...NO_SELECTION, page: view.page + 1 + offset, by: data.levels[view.level].name});
  if (getElement(offset > 0 ? "next" : "back").disabled) getElement(offset > 0 ? "back" : "next").focus();
}

function redraw() {
  if (view.selected) renderChart(view);
  renderScrollHints();
}

handleLinks(getElement("list"), () => {
  focusSelectedRow();
  if (!isTotal(view.selected)) scrollToChart();
});
handleLinks(getElement("breadcrumbs"), focusSelectedRow);
handleLinks(getElement("attention"), link => {
  focusSelectedRow();
  if (link.id === "all-flagged") getElement("browse").scrollIntoView();
  else scrollToChart();
});
getElement("search").oninput = event => applySearch(event.target.value);
getElement("level").onchange = event => updateState({...NO_SELECTION, by: event.target.value});
getElement("show").onchange = event => updateState({...NO_SELECTION, show: event.target.value});
getElement("order").onchange = event =>
  updateState({...NO_SELECTION, order: event.target.value, by: view.isFiltered ? "" : data.levels[view.level].name});
getElement("back").onclick = () => turnPage(-1);
getElement("next").onclick = () => turnPage(1);
getElement("every").onchange = event => updateState({every: event.target.checked ? "1" : ""}, {replace: true});
getElement("copy").onclick = copyLink;
for (const event of ["beforeprint", "afterprint"]) {
  addEventListener(event, () => {
    document.body.classList.toggle("printing", event === "beforeprint");
    redraw();
  });
}
addEventListener("hashchange", render);
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);

for (const box of document.querySelectorAll(".scroll")) box.before(createElement("p", {className: "scroll-hint note screen"}));
getElement("browse").hidden = getElement("search").hidden = rows.length === 1;
renderAttention();
render();
if (view.selected && location.hash && !view.unknownKey) scrollToChart();
