// What every page has: the theme, switches, links, folds, and what Back and a reload restore.
// Names come from the user's model, so they only ever reach the page as text nodes and attribute values.

const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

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

function press(group, isChosen) {
  for (const option of group.children) option.setAttribute("aria-pressed", isChosen(option));
}

// Run the action that `actions` has for a key, unless the browser has a shortcut for it.
function onKey(event, actions) {
  const action = actions[event.key];
  if (!action || event.altKey || event.metaKey || event.ctrlKey) return;
  event.preventDefault();
  action();
}

// Make `items` one Tab stop, within which the arrow keys move. `moreKeys(item)` may add or replace actions.
function oneTabStop(items, moreKeys = () => ({})) {
  let current = items.find((item) => item === document.activeElement) ?? items[0];
  items.forEach((item, place) => {
    const goTo = (other) => () => items.at(other)?.focus();
    const back = goTo(Math.max(place - 1, 0)), on = goTo(place + 1);
    item.tabIndex = item === current ? 0 : -1;
    item.onfocus = () => {
      current.tabIndex = -1;
      current = item;
      current.tabIndex = 0;
    };
    item.onkeydown = (event) => onKey(event, {
      ArrowLeft: back, ArrowUp: back, ArrowRight: on, ArrowDown: on, Home: goTo(0), End: goTo(-1), ...moreKeys(item),
    });
  });
}

// What the reader has chosen stays with this entry of the browser's history, so Back and a reload find it again.
function recalled(key) {
  return history.state?.[key];
}

function remember(key, value) {
  try {
    history.replaceState({ ...history.state, [key]: value }, "");
  } catch {
    // A notebook's frame may have no history, and Safari limits how often it changes.
  }
}

// Before a link changes the page, so that Back returns to where it was followed. A frame leaves Back to its notebook.
function addHistoryEntry() {
  if (window === top) history.pushState(history.state, "");
}

// One choice holds for every report. A notebook's frame has no storage.
function setUpTheme() {
  const root = document.documentElement.dataset, key = "lightning-gpuprof-theme";
  try {
    if (localStorage[key]) root.theme = localStorage[key];
  } catch {}
  byId("theme").onclick = () => {
    const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.theme = dark ? "light" : "dark";
    try {
      localStorage[key] = root.theme;
    } catch {}
  };
}

// Each button of a switch shows the panel that it controls.
function showPanel(chosen) {
  press(chosen.parentNode, (option) => option === chosen);
  for (const option of chosen.parentNode.children) byId(option.getAttribute("aria-controls")).hidden = option !== chosen;
}

function setUpFolds() {
  const folds = all("details");
  folds.forEach((fold, place) => {
    fold.open = recalled("folds")?.[place] ?? fold.open;
    fold.ontoggle = () => remember("folds", folds.map((other) => other.open));
  });
  let closed = [];
  addEventListener("beforeprint", () => {
    closed = folds.filter((fold) => !fold.open);
    for (const fold of closed) fold.open = true;
  });
  addEventListener("afterprint", () => {
    for (const fold of closed) fold.open = false;
  });
}

function setUpPage() {
  setUpTheme();
  setUpFolds();
  for (const option of all("[aria-controls]")) {
    const panel = option.getAttribute("aria-controls");
    if (recalled("panel") === panel) showPanel(option);
    option.onclick = () => {
      showPanel(option);
      remember("panel", panel);
    };
  }
  // In a notebook's frame, following a fragment would load the notebook's own address.
  for (const link of all("a[href^='#']")) {
    link.onclick = (event) => {
      event.preventDefault();
      addHistoryEntry();
      const target = byId(link.hash.slice(1));
      target.tabIndex = -1;
      target.focus({ preventScroll: true });
      target.scrollIntoView();
    };
  }
}
