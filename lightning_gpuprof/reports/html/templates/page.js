"use strict";
// Names come from the user's model, so they only ever reach the page as text nodes and attribute values.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function button(text, onClick) {
  const made = element("button", "", text);
  made.type = "button";
  made.onclick = onClick;
  return made;
}

function press(group, chosen) {
  for (const option of group.children) option.setAttribute("aria-pressed", chosen(option));
}

// The same three digits and prefixes as reports/text.py.
function format(value, unit) {
  if (value === null) return "-";
  if (value === 0) return "0";
  if (value < 0) return `-${format(-value, unit)}`;
  const digits = (number) => number.toFixed(number >= 99.95 ? 0 : number >= 9.995 ? 1 : 2);
  if (unit === "%") return value < 0.0005 ? "<0.1%" : `${(value * 100).toFixed(value >= 0.0995 ? 0 : 1)}%`;
  if (unit === "s") {
    const [factor, name] = value >= 0.9995 ? [1, "s"] : value >= 0.0009995 ? [1e3, "ms"] : [1e6, "us"];
    return `${digits(value * factor)} ${name}`;
  }
  const power = Math.min(6, Math.max(0, Math.floor(Math.log10(value / 0.9995) / 3)));
  const number = power || !Number.isInteger(value) ? digits(value / 1000 ** power) : value;
  return `${number} ${" kMGTPE"[power].trim()}${unit}`.trim();
}

// reports/layer_tree.py describes the rows.
function readRows(rows) {
  const nodes = [];
  for (const [index, segment, type, text] of rows) {
    const parent = nodes[index], cells = text.split(" ");
    const node = {
      parent, type, children: [], label: segment ?? "(own)", depth: parent ? parent.depth + 1 : 0,
      name: !parent ? segment : segment === null ? parent.name : `${parent.name}.${segment}`,
      cells, values: cells.map((cell) => (cell === "-" ? null : parseFloat(cell))),
    };
    parent?.children.push(node);
    nodes.push(node);
  }
  return nodes;
}

function layerTable(data) {
  const table = byId("tree"), search = byId("search");
  const layers = readRows(data.layers);
  const tops = {
    tree: layers.filter((node) => !node.parent),
    flat: layers.filter((node) => !node.children.length),
    types: readRows(data.types),
  };
  const columns = data.columns.map((column, index) => ({ ...column, index }));
  const tabs = [...new Set(columns.map((column) => column.tab))];
  const NAME = -1;
  let view = data.view, tab = tabs[0], order = null, shown = [];
  let open = new Set(layers.filter((node) => node.depth + 1 < data.depth)), openBeforeSearch = null;

  const isOpen = (node) => open.has(node) && node.children.length > 0;
  const query = () => search.value.trim().toLowerCase();
  const matches = (node, text) => `${node.name}\n${node.type ?? ""}`.toLowerCase().includes(text);

  function sorted(nodes) {
    if (!order) return nodes;
    const { index, sign } = order;
    if (index === NAME) return [...nodes].sort((a, b) => sign * a.name.localeCompare(b.name, "en", { numeric: true }));
    const unknown = (node) => node.values[index] === null;
    return [...nodes].sort((a, b) => unknown(a) - unknown(b) || sign * (a.values[index] - b.values[index]));
  }

  function ancestorsOfMatches(text) {
    const found = new Set();
    for (const node of layers) {
      if (matches(node, text)) for (let it = node.parent; it && !found.has(it); it = it.parent) found.add(it);
    }
    return found;
  }

  function visibleRows() {
    const text = query(), rows = [];
    const leading = text && view === "tree" ? ancestorsOfMatches(text) : new Set();
    (function visit(nodes, insideMatch) {
      for (const node of sorted(nodes)) {
        const match = insideMatch || matches(node, text);
        if (!match && !leading.has(node)) continue;
        rows.push(node);
        if (open.has(node)) visit(node.children, match && !leading.has(node));
      }
    })(tops[view], false);
    return rows;
  }

  function heading(text, index) {
    const first = index === NAME ? 1 : -1;
    const cell = element("th", index === NAME ? "text" : "", button(text, () => {
      // Largest first, then smallest first, then the model's own order again.
      order = order?.index !== index ? { index, sign: first } : order.sign === first ? { index, sign: -first } : null;
      for (const other of cell.parentNode.children) other.removeAttribute("aria-sort");
      mark();
      drawBody();
    }));
    function mark() {
      if (order?.index === index) cell.setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
    }
    cell.scope = "col";
    mark();
    return cell;
  }

  function drawHead(visible) {
    const groups = element("tr", "", element("td"));
    visible.forEach((column, place) => {
      if (column.group === visible[place - 1]?.group) groups.lastChild.colSpan += 1;
      else groups.append(element("th", "group", column.group));
    });
    const names = heading(view === "types" ? "type" : "layer", NAME);
    const labels = element("tr", "", names, ...visible.map((column) => heading(column.label, column.index)));
    table.tHead.replaceChildren(...(visible[0]?.group ? [groups] : []), labels);
  }

  function nameCell(node) {
    const cell = element("th", "text");
    cell.scope = "row";
    cell.title = node.name;
    cell.style.setProperty("--depth", view === "tree" ? node.depth : -1);
    if (node.children.length) {
      node.toggle = button(node.label, () => setOpen(node, !open.has(node)));
      node.toggle.setAttribute("aria-expanded", open.has(node));
      node.toggle.onkeydown = (event) => move(event, node);
    }
    cell.append(node.toggle ?? (view === "tree" ? node.label : node.name), element("small", "", node.type ?? ""));
    return cell;
  }

  function valueCell(node, column, largest) {
    const value = node.values[column.index], text = node.cells[column.index];
    const cell = element("td", value ? "" : "none", format(value, column.unit) + (text.endsWith("+") ? "+" : ""));
    if (column.differences) {
      const change = Number(text.split(":")[1] ?? 0);
      const verdict = column.unit === "s" ? "" : change > 0 ? "worse" : "better"; // one layer's time is noisy
      cell.append(element("small", verdict, change ? (change > 0 ? "+" : "") + format(change, column.unit) : ""));
    }
    if (column.bar && value > 0 && !isOpen(node)) {
      const bar = cell.appendChild(element("i", column.bar));
      bar.style.setProperty("--share", value / largest);
    }
    return cell;
  }

  function drawBody() {
    const visible = columns.filter((column) => column.tab === tab);
    shown = visibleRows();
    // Bars of one unit share a scale. An open row has none: the rows below it divide its cost.
    const largest = {};
    for (const { unit, index, bar } of visible) {
      for (const node of shown) if (bar && !isOpen(node)) largest[unit] = Math.max(largest[unit] ?? 0, node.values[index]);
    }
    const body = element("tbody");
    for (const node of shown) {
      const cells = visible.map((column) => valueCell(node, column, largest[column.unit]));
      body.append(element("tr", isOpen(node) ? "open" : "", nameCell(node), ...cells));
    }
    table.tBodies[0].replaceWith(body);
    const all = view === "tree" ? layers.length : tops[view].length;
    byId("count").textContent = shown.length ? `${shown.length} of ${all} rows` : "No layer matches.";
  }

  function draw() {
    press(byId("views"), (option) => option.value === view);
    press(byId("tabs"), (option) => option.textContent === tab);
    byId("expand").disabled = byId("collapse").disabled = view !== "tree";
    drawHead(columns.filter((column) => column.tab === tab));
    drawBody();
  }

  function setOpen(node, wanted) {
    open[wanted ? "add" : "delete"](node);
    drawBody();
    node.toggle.focus();
  }

  function move(event, node) {
    const stops = shown.filter((it) => it.toggle), place = stops.indexOf(node);
    const action = {
      ArrowDown: () => stops[place + 1]?.toggle.focus(),
      ArrowUp: () => stops[place - 1]?.toggle.focus(),
      ArrowRight: () => setOpen(node, true),
      ArrowLeft: () => (open.has(node) ? setOpen(node, false) : node.parent?.toggle.focus()),
    }[event.key];
    if (!action || event.altKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  search.oninput = () => {
    openBeforeSearch ??= open;
    open = query() ? ancestorsOfMatches(query()) : openBeforeSearch;
    if (!query()) openBeforeSearch = null;
    drawBody();
  };
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    search.focus();
  });
  byId("expand").onclick = () => { open = new Set(layers); drawBody(); };
  byId("collapse").onclick = () => { open = new Set(); drawBody(); };
  for (const option of byId("views").children) option.onclick = () => { view = option.value; draw(); };
  byId("tabs").append(...tabs.map((name) => button(name, () => { tab = name; order = null; draw(); })));
  byId("tabs").hidden = tabs.length < 2;
  draw();
}

byId("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
};

for (const chosen of document.querySelectorAll("[aria-controls]")) {
  chosen.onclick = () => {
    press(chosen.parentNode, (option) => option === chosen);
    for (const option of chosen.parentNode.children) byId(option.getAttribute("aria-controls")).hidden = option !== chosen;
  };
}

// In a notebook's frame, following a fragment would load the notebook's own address.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = (event) => {
    event.preventDefault();
    byId(link.hash.slice(1)).scrollIntoView();
  };
}

addEventListener("pointermove", (event) => {
  const tip = byId("tip"), text = event.target.dataset?.tip;
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = "0";
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.max(4, event.clientY - tip.offsetHeight - 10)}px`;
});
addEventListener("scroll", () => { byId("tip").hidden = true; });

if (byId("data")) layerTable(JSON.parse(byId("data").textContent));
