// The table of layers, as a tree, as blocks of one depth, as a flat list or with a row for each type.

const ASCENDING = 1, DESCENDING = -1;
const ROWS_AT_ONCE = 1000; // a browser takes seconds to lay out ten times as many, so the rest come with scrolling

class LayerTable {
  constructor(data) {
    this.data = { ...data, cells: data.cells.map(([text, value]) => ({ text, value })) };
    this.table = byId("tree");
    this.scroller = this.table.parentNode;
    this.searchBox = byId("search");
    this.layers = readRows(data.layers, this.data);
    const leaves = this.layers.filter((node) => !node.children.length);
    const blocks = this.layers.filter((node) => node.depth < data.depth && (node.depth + 1 === data.depth || !node.children.length));
    this.nodesOf = { tree: this.layers, blocks, flat: leaves, types: readRows(data.types, this.data) };
    this.allColumns = data.columns.map((column, index) => ({ ...column, index }));
    this.isComparison = this.allColumns.some((column) => column.differences);
    this.table.classList.toggle("compared", this.isComparison);
    this.connectControls();
    this.restore();
  }

  // As this entry of the browser's history left it, or else as the page opens.
  restore() {
    const saved = recalled("layers") ?? {};
    const nodesAt = (indices) => new Set(indices.map((index) => this.layers[index]).filter(Boolean));
    this.view = saved.view ?? this.data.view;
    this.tab = (this.allColumns.find((column) => column.tab === saved.tab) ?? this.allColumns[0])?.tab;
    this.order = saved.order ? { column: this.allColumns[saved.order.index] ?? null, sign: saved.order.sign } : null;
    this.open = saved.open ? nodesAt(saved.open) : new Set(this.layers.filter((node) => node.depth + 1 < this.data.depth));
    this.openBeforeSearch = saved.openBeforeSearch ? nodesAt(saved.openBeforeSearch) : null;
    this.searchBox.value = saved.query ?? "";
    this.draw();
  }

  save() {
    const indices = (nodes) => nodes && [...nodes].filter((node) => node.children.length).map((node) => node.index);
    const { view, tab, query } = this, order = this.order && { index: this.order.column?.index, sign: this.order.sign };
    remember("layers", { view, tab, query, order, open: indices(this.open), openBeforeSearch: indices(this.openBeforeSearch) });
  }

  get columns() { return this.allColumns.filter((column) => column.tab === this.tab); }
  get query() { return this.searchBox.value.trim(); }
  isOpen(node) { return this.open.has(node) && node.children.length > 0; }

  connectControls() {
    const tabs = [...new Set(this.allColumns.map((column) => column.tab))];
    byId("tabs").append(...tabs.map((tab) => button(tab, () => this.showTab(tab))));
    byId("tabs").classList.toggle("single", tabs.length < 2);
    for (const option of byId("views").children) option.onclick = () => this.showView(option.value);
    byId("expand").onclick = () => this.setAllOpen(this.layers);
    byId("collapse").onclick = () => this.setAllOpen([]);
    this.searchBox.oninput = () => this.runSearch();
    for (const link of all("[data-rank-by]")) link.onclick = () => this.rank(link.dataset.rankBy, Number(link.value));
    this.scroller.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = this.scroller;
      if (scrollTop + 2 * clientHeight > scrollHeight) this.drawRows(this.drawn + ROWS_AT_ONCE);
    });
    addEventListener("beforeprint", () => this.drawRows(Infinity));
    addEventListener("popstate", () => this.restore());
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
    this.drawBody(this.drawn);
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
    addHistoryEntry();
    this.view = "tree";
    this.searchBox.value = quoted(name);
    this.runSearch();
    this.draw();
    byId("layers").scrollIntoView();
    (this.rows.find((node) => this.found.matches.has(node))?.handle ?? this.searchBox).focus();
  }

  // Every row of one run's largest differences, in their order.
  rank(tab, place) {
    addHistoryEntry();
    this.tab = tab;
    this.view = this.data.view === "types" ? "types" : "blocks";
    this.order = { column: this.columns[place], sign: DESCENDING };
    this.searchBox.value = "";
    this.runSearch();
    this.draw();
    byId("layers").scrollIntoView();
    this.rows[0]?.handle.focus();
  }

  scrollToTop() { this.scroller.scrollTop = 0; }

  // The matches with their ancestors, and all that is open inside a match.
  visibleRows({ matches, isNamed }) {
    const nodes = this.nodesOf[this.view];
    if (this.view !== "tree") return sorted(nodes.filter((node) => matches.has(node)), this.order);
    const ancestors = this.query ? ancestorsOf(matches) : new Set();
    const rows = [];
    const visit = (siblings, insideMatch) => {
      for (const node of sorted(siblings, this.order)) {
        const wanted = insideMatch || matches.has(node);
        if (!wanted && !ancestors.has(node)) continue;
        rows.push(node);
        if (this.open.has(node)) visit(node.children, wanted && (isNamed || !ancestors.has(node)));
      }
    };
    visit(nodes.filter((node) => !node.parent), false);
    return rows;
  }

  draw() {
    press(byId("views"), (option) => option.value === this.view);
    press(byId("tabs"), (option) => option.textContent === this.tab);
    byId("expand").disabled = byId("collapse").disabled = this.view !== "tree";
    byId("meaning").textContent = `${this.data.meanings[this.view]} ${this.data.marks}`;
    this.drawHead();
    this.drawBody();
  }

  drawHead() {
    const columns = this.columns, groups = element("tr", "", element("td"));
    columns.forEach((column, place) => {
      if (column.group === columns[place - 1]?.group) groups.lastChild.colSpan += 1;
      else groups.append(element("th", "group", element("span", "", column.group)));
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

  drawBody(atLeast = 0) {
    this.found = search(this.nodesOf[this.view], this.query);
    this.rows = this.visibleRows(this.found);
    this.largest = this.largestByUnit(this.rows);
    this.drawn = 0;
    this.table.tBodies[0].replaceWith(element("tbody"));
    this.drawRows(Math.max(atLeast, ROWS_AT_ONCE));
    this.save();
  }

  // Add rows until there are `count`, or all.
  drawRows(count) {
    const columns = this.columns, rows = this.rows.slice(0, count);
    if (this.drawn && this.drawn === rows.length) return;
    for (const node of rows.slice(this.drawn)) {
      const row = element("tr", "", this.nameCell(node), ...columns.map((column) => this.valueCell(node, column)));
      row.classList.toggle("open", this.isOpen(node));
      row.classList.toggle("linked", this.found.isNamed === true && this.found.matches.has(node));
      this.table.tBodies[0].append(row);
    }
    this.drawn = rows.length;
    const nodeOf = new Map(rows.map((node) => [node.handle, node]));
    oneTabStop([...nodeOf.keys()], (handle) => this.treeKeys(nodeOf.get(handle)));
    byId("count").textContent = this.status();
  }

  treeKeys(node) {
    if (this.view !== "tree") return { ArrowLeft: null, ArrowRight: null }; // they scroll
    return {
      ArrowRight: node.children.length && !this.isOpen(node) ? () => this.setOpen(node, true) : null,
      ArrowLeft: () => (this.isOpen(node) ? this.setOpen(node, false) : node.parent?.handle.focus()),
    };
  }

  status() {
    if (!this.rows.length) return "No layer matches.";
    let text = `${this.rows.length} of ${this.nodesOf[this.view].length} rows`;
    const column = this.order?.column;
    if (column) text += `, sorted by ${this.describe(column)}`;
    if (this.drawn < this.rows.length) text += `. Scroll down for those after the first ${this.drawn}`;
    return this.found.isNearest ? `${text}. No layer has that name, so these are the nearest that hold it.` : `${text}.`;
  }

  // In a comparison the tab is the measure, and the column a run.
  describe(column) {
    if (!this.isComparison) return `${column.group.toLowerCase()} ${column.label}`;
    const measure = `${column.tab[0].toLowerCase()}${column.tab.slice(1)} of ${column.label}`;
    return column.differences ? `the size of the difference in ${measure}` : measure;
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
      node.handle = element("span", "", node.isOwn ? `${node.name} ${this.data.own}` : node.name);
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

  valueCell(node, column) {
    const { text, value } = node.cells[column.index], cell = element("td", value ? "" : "none", text);
    cell.classList.toggle("barred", column.bar !== "");
    if (column.differences) cell.append(differenceNote(node.differences[column.index], column.verdicts));
    if (column.bar && value > 0 && !this.isOpen(node)) {
      const bar = cell.appendChild(element("i", column.bar));
      bar.style.setProperty("--share", value / this.largest[column.unit]);
    }
    return cell;
  }
}

// A name that leads nowhere, such as that of work outside the passes, is plain text.
function connectLinks(table) {
  const names = new Set(table?.layers.map((node) => node.name));
  for (const link of all("[data-layer]")) {
    if (names.has(link.dataset.layer)) link.onclick = () => table.find(link.dataset.layer);
    else link.replaceWith(element("span", link.className, ...link.childNodes));
  }
}

function differenceNote({ text, value }, hasVerdict) {
  if (!value) return element("small");
  const verdict = value > 0 ? "worse" : "better";
  return element("small", hasVerdict ? verdict : "", text);
}
