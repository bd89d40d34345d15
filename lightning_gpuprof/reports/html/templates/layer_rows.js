// The rows of the table of layers: reading, searching and sorting them. layer_tree.py describes the data.

function readCell(text) {
  const [value, difference = 0] = text.split(":");
  return { value: value === "-" ? null : parseFloat(value), isLowerBound: value.endsWith("+"), difference: Number(difference) };
}

function readRows(rows) {
  const nodes = [];
  for (const [parentIndex, lastPart, type, cells, inputs] of rows) {
    const parent = nodes[parentIndex], isOwn = lastPart === null;
    const node = { parent, type, inputs, isOwn, name: lastPart, label: lastPart, depth: 0, children: [] };
    node.cells = cells.split(" ").map(readCell);
    if (parent) {
      node.name = isOwn ? parent.name : `${parent.name}.${lastPart}`;
      node.label = isOwn ? "(own)" : lastPart;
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

// The rows whose name, type or inputs contain the text. If there is none, the text may name a parameter, or a layer
// inside a wrapper that a comparison leaves out: then the deepest rows whose names it passes through.
function search(nodes, text) {
  const found = nodes.filter((node) => [node.name, node.type, node.inputs].join("\n").toLowerCase().includes(text));
  if (found.length || !text.includes(".")) return { matches: new Set(found), isExact: true };
  const parts = text.split("."), partsOf = (node) => node.name.toLowerCase().split(".");
  const along = nodes.filter((node) => isSubsequence(partsOf(node), parts));
  const deepest = along.reduce((most, node) => Math.max(most, partsOf(node).length), 0);
  return { matches: new Set(along.filter((node) => partsOf(node).length === deepest)), isExact: false };
}

function ancestorsOf(nodes) {
  const ancestors = new Set();
  for (const node of nodes) {
    for (let above = node.parent; above && !ancestors.has(above); above = above.parent) ancestors.add(above);
  }
  return ancestors;
}

// An order is {column, sign}; with no column it is by name. A column of differences ranks by their size.
function sorted(nodes, order) {
  if (!order) return nodes;
  const { column, sign } = order;
  if (!column) return nodes.toSorted((a, b) => sign * a.name.localeCompare(b.name, "en", { numeric: true }));
  const cell = (node) => node.cells[column.index];
  const rank = (node) => (column.differences ? Math.abs(cell(node).difference) : cell(node).value);
  const known = nodes.filter((node) => cell(node).value !== null), unknown = nodes.filter((node) => cell(node).value === null);
  return [...known.sort((a, b) => sign * (rank(a) - rank(b))), ...unknown];
}
