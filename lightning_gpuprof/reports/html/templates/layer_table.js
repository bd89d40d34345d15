// The table of layers, as a tree, a flat list or a row for each type.

const ASCENDING = 1, DESCENDING = -1;

class LayerTable {
  constructor(data) {
    this.table = byId("tree");
    this.searchBox = byId("search");
    this.layers = readRows(data.layers);
    this.nodesOf = { tree: this.layers, flat: this.layers.filter((node) => !node.children.length), types: readRows(data.types) };
    this.allColumns = data.columns.map((column, index) => ({ ...column, index }));
    this.isComparison = this.allColumns.some((column) => column.differences);
    this.view = data.view;
    this.tab = this.allColumns[0]?.tab;
    this.order = null;
    this.open = new Set(this.layers.filter((node) => node.depth + 1 < data.depth));
    this.openBeforeSearch = null;
    this.table.classList.toggle("compared", this.isComparison);
    this.connectControls();
    this.draw();
  }

  get columns() { return this.allColumns.filter((column) => column.tab === this.tab); }
  get query() { return this.searchBox.value.trim().toLowerCase(); }
  isOpen(node) { return this.open.has(node) && node.children.length > 0; }

  connectControls() {
    const tabs = [...new Set(this.allColumns.map((column) => column.tab))];
    byId("tabs").append(...tabs.map((tab) => button(tab, () => this.showTab(tab))));
    byId("tabs").classList.toggle("single", tabs.length < 2);
    for (const option of byId("views").children) option.onclick = () => this.showView(option.value);
    byId("expand").onclick = () => this.setAllOpen(this.layers);
    byId("collapse").onclick = () => this.setAllOpen([]);
    this.searchBox.oninput = () => this.runSearch();
    for (const link of all("[data-layer]")) link.onclick = () => this.find(link.dataset.layer);
    addEventListener("keydown", (event) => {
      if (event.target !== this.searchBox) onKey(event, { "/": () => this.searchBox.focus() });
    });
  }

  // In a comparison the same run stays sorted, by the new measure.
  showTab(tab) {
    const place = this.columns.indexOf(this.order?.column);
    this.tab = tab;
    if (this.isComparison && place >= 0) this.order.column = this.columns[place];
    this.draw();
  }

  showView(view) {
    this.view = view;
    this.draw();
    this.scrollToTop();
  }

  setAllOpen(nodes) {
    this.open = new Set(nodes);
    this.drawBody();
  }

  setOpen(node, wanted) {
    if (wanted) this.open.add(node);
    else this.open.delete(node);
    this.drawBody();
    node.handle.focus();
  }

  // Largest first, then smallest first, then the model's own order again. Names start from A.
  sortBy(column) {
    const first = column ? DESCENDING : ASCENDING;
    if (!this.order || this.order.column !== column) this.order = { column, sign: first };
    else this.order = this.order.sign === first ? { column, sign: -first } : null;
    this.markSortedHeading();
    this.drawBody();
    this.scrollToTop();
  }

  runSearch() {
    if (this.query) {
      this.openBeforeSearch ??= this.open;
      this.open = ancestorsOf(search(this.layers, this.query).matches);
    } else {
      this.open = this.openBeforeSearch ?? this.open;
      this.openBeforeSearch = null;
    }
    this.drawBody();
    this.scrollToTop();
  }

  find(name) {
    if (this.view === "types") this.showView("tree");
    this.searchBox.value = name;
    this.runSearch();
    byId("layers").scrollIntoView();
    (this.layers.find((node) => node.name === name && node.handle?.isConnected)?.handle ?? this.searchBox).focus();
  }

  scrollToTop() { this.table.parentNode.scrollTop = 0; }

  // The matches with their ancestors, and all that is open inside a match.
  visibleRows(matches) {
    const nodes = this.nodesOf[this.view];
    if (this.view !== "tree") return sorted(nodes.filter((node) => matches.has(node)), this.order);
    const ancestors = this.query ? ancestorsOf(matches) : new Set();
    const rows = [];
    const visit = (siblings, insideMatch) => {
      for (const node of sorted(siblings, this.order)) {
        const wanted = insideMatch || matches.has(node);
        if (!wanted && !ancestors.has(node)) continue;
        rows.push(node);
        if (this.open.has(node)) visit(node.children, wanted && !ancestors.has(node));
      }
    };
    visit(nodes.filter((node) => !node.parent), false);
    return rows;
  }

  draw() {
    press(byId("views"), (option) => option.value === this.view);
    press(byId("tabs"), (option) => option.textContent === this.tab);
    byId("expand").disabled = byId("collapse").disabled = this.view !== "tree";
    this.drawHead();
    this.drawBody();
  }

  drawHead() {
    const columns = this.columns, groups = element("tr", "", element("td"));
    columns.forEach((column, place) => {
      if (column.group === columns[place - 1]?.group) groups.lastChild.colSpan += 1;
      else groups.append(element("th", "group", column.group));
    });
    this.headings = new Map([null, ...columns].map((column) => [column, this.heading(column)]));
    const labels = element("tr", "", ...this.headings.values());
    this.table.tHead.replaceChildren(...(columns[0]?.group ? [groups, labels] : [labels]));
    oneTabStop(all("button", labels));
    this.markSortedHeading();
  }

  heading(column) {
    const text = column?.label ?? (this.view === "types" ? "type" : "layer");
    const cell = element("th", column ? "" : "text", button(text, () => this.sortBy(column)));
    if (column?.differences) cell.append(element("small", "", "and difference"));
    cell.scope = "col";
    return cell;
  }

  markSortedHeading() {
    for (const cell of this.headings.values()) cell.removeAttribute("aria-sort");
    if (!this.order) return;
    this.headings.get(this.order.column)?.setAttribute("aria-sort", this.order.sign === ASCENDING ? "ascending" : "descending");
  }

  drawBody() {
    const { matches, isExact } = search(this.nodesOf[this.view], this.query);
    const rows = this.visibleRows(matches), columns = this.columns, largest = this.largestByUnit(rows);
    const body = element("tbody");
    for (const node of rows) {
      const cells = columns.map((column) => this.valueCell(node, column, largest[column.unit]));
      body.append(element("tr", this.isOpen(node) ? "open" : "", this.nameCell(node), ...cells));
    }
    this.table.tBodies[0].replaceWith(body);
    const nodeOf = new Map(rows.map((node) => [node.handle, node]));
    oneTabStop([...nodeOf.keys()], (handle) => this.treeKeys(nodeOf.get(handle)));
    byId("count").textContent = this.status(rows.length, isExact);
  }

  treeKeys(node) {
    if (this.view !== "tree") return { ArrowLeft: null, ArrowRight: null }; // they scroll
    return {
      ArrowRight: node.children.length && !this.isOpen(node) ? () => this.setOpen(node, true) : null,
      ArrowLeft: () => (this.isOpen(node) ? this.setOpen(node, false) : node.parent?.handle.focus()),
    };
  }

  status(shown, isExact) {
    if (!shown) return "No layer matches.";
    let text = `${shown} of ${this.nodesOf[this.view].length} rows`;
    const column = this.order?.column;
    if (column) text += `, sorted by ${column.differences ? "the size of the difference in " : ""}${column.group} ${column.label}`;
    return isExact ? text : `${text}. No layer has that name, so this is the one that contains it.`;
  }

  // Bars of one unit share a scale. An open row has none: the rows below it divide its cost.
  largestByUnit(rows) {
    const largest = {}, closed = rows.filter((node) => !this.isOpen(node));
    for (const { unit, index } of this.columns.filter((column) => column.bar)) {
      largest[unit] = closed.reduce((most, node) => Math.max(most, node.cells[index].value), largest[unit] ?? 0);
    }
    return largest;
  }

  nameCell(node) {
    if (this.view !== "tree") {
      node.handle = element("span", "", node.isOwn ? `${node.name} (own)` : node.name);
    } else if (node.children.length) {
      node.handle = button(node.label, () => this.setOpen(node, !this.open.has(node)));
      node.handle.setAttribute("aria-expanded", this.open.has(node));
    } else {
      node.handle = element("span", "", node.label);
    }
    const cell = element("th", "text", node.handle, " ", element("small", "", node.type ?? ""));
    if (node.inputs) cell.append(" ", element("small", "inputs", node.inputs));
    cell.scope = "row";
    cell.title = node.name;
    cell.style.setProperty("--depth", this.view === "tree" ? node.depth : -1);
    return cell;
  }

  valueCell(node, column, largest) {
    const { value, isLowerBound, difference } = node.cells[column.index];
    const cell = element("td", value ? "" : "none", format(value, column.unit) + (isLowerBound ? "+" : ""));
    cell.classList.toggle("barred", column.bar !== "");
    if (column.differences) cell.append(differenceNote(difference, column.unit));
    if (column.bar && value > 0 && !this.isOpen(node)) {
      const bar = cell.appendChild(element("i", column.bar));
      bar.style.setProperty("--share", value / largest);
    }
    return cell;
  }
}

function differenceNote(difference, unit) {
  if (!difference) return element("small");
  const [sign, verdict] = difference > 0 ? ["+", "worse"] : ["", "better"];
  return element("small", unit === "s" ? "" : verdict, sign + format(difference, unit)); // one layer's time is noisy
}
