// The rows of the table of layers: reading, searching and sorting them. layer_table.py describes the data.

function readRows(rows, data) {
  const nodes = [], cellsAt = (indices) => indices.map((index) => data.cells[index]);
  for (const [parentIndex, lastPart, type, inputs, cells, differences] of rows) {
    const parent = nodes[parentIndex], isOwn = lastPart === null;
    const node = { parent, type, inputs, isOwn, name: lastPart, label: lastPart, depth: 0, children: [] };
    Object.assign(node, { index: nodes.length, cells: cellsAt(cells), differences: cellsAt(differences) });
    if (parent) {
      node.name = isOwn ? parent.name : `${parent.name}.${lastPart}`;
      node.label = isOwn ? data.own : lastPart;
      node.depth = parent.depth + 1;
      parent.children.push(node);
    }
    nodes.push(node);
  }
  return nodes;
}

function isSubsequence(parts, within) {
  let place = 0;
  return parts.every((part) => (place = within.indexOf(part, place) + 1) > 0);
}

// A link to a layer searches for its name in quotes, which find only the layer of that very name.
const quoted = (name) => `"${name}"`;

// The rows whose name, type or inputs contain the text. If there is none, the text may name a parameter, or a layer
// inside a wrapper that a comparison leaves out: then the deepest rows whose names it passes through.
function search(nodes, query) {
  if (!query) return { matches: new Set(nodes) };
  if (/^".*"$/s.test(query)) return { matches: new Set(nodes.filter((node) => quoted(node.name) === query)), isNamed: true };
  const text = query.toLowerCase();
  const found = nodes.filter((node) => [node.name, node.type, node.inputs].join("\n").toLowerCase().includes(text));
  if (found.length || !text.includes(".")) return { matches: new Set(found) };
  const parts = text.split("."), partsOf = (node) => node.name.toLowerCase().split(".");
  const along = nodes.filter((node) => isSubsequence(partsOf(node), parts));
  const deepest = along.reduce((most, node) => Math.max(most, partsOf(node).length), 0);
  return { matches: new Set(along.filter((node) => partsOf(node).length === deepest)), isNearest: true };
}

function ancestorsOf(nodes) {
  const ancestors = new Set();
  for (const node of nodes) {
    for (let above = node.parent; above && !ancestors.has(above); above = above.parent) ancestors.add(above);
  }
  return ancestors;
}

const byName = new Intl.Collator("en", { numeric: true }).compare;

// An order is {column, sign}; with no column it is by name. A column of differences ranks by their size.
function sorted(nodes, order) {
  if (!order) return nodes;
  const { column, sign } = order;
  if (!column) return nodes.toSorted((a, b) => sign * byName(a.name, b.name));
  const value = (node) => node.cells[column.index].value;
  const rank = column.differences ? (node) => Math.abs(node.differences[column.index].value) : value;
  const known = nodes.filter((node) => value(node) !== null), unknown = nodes.filter((node) => value(node) === null);
  return [...known.sort((a, b) => sign * ((rank(a) > rank(b)) - (rank(a) < rank(b)))), ...unknown];
}
