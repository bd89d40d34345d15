// What every page has: the theme, switches, links, wide tables and printing.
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
  let current = items[0];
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

// Say so while columns lie to the right, and keep what gets the focus clear of the headings that stay in place.
function watchOverflow(scroller) {
  const table = scroller.querySelector("table");
  const namesWidth = () => table.querySelector("tbody th")?.offsetWidth ?? 0;
  const more = button("more columns →", () => scroller.scrollBy({ left: scroller.clientWidth - namesWidth() - 24 }));
  more.className = "more";
  more.tabIndex = -1; // the arrow keys scroll the table itself
  scroller.before(more);
  function update() {
    const beyond = scroller.scrollWidth - scroller.clientWidth;
    more.hidden = beyond < 2;
    scroller.classList.toggle("goes-on", beyond - scroller.scrollLeft >= 2);
    scroller.classList.toggle("scrolled", scroller.scrollLeft > 0);
    scroller.style.scrollPadding = `${table.tHead.offsetHeight + 4}px 0 4px ${namesWidth()}px`;
  }
  scroller.onscroll = update;
  const sizes = new ResizeObserver(() => requestAnimationFrame(update));
  sizes.observe(scroller);
  sizes.observe(table);
  update();
}

function setUpPage() {
  byId("theme").onclick = () => {
    const root = document.documentElement.dataset;
    const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.theme = dark ? "light" : "dark";
  };
  for (const chosen of all("[aria-controls]")) {
    chosen.onclick = () => {
      press(chosen.parentNode, (option) => option === chosen);
      for (const option of chosen.parentNode.children) byId(option.getAttribute("aria-controls")).hidden = option !== chosen;
    };
  }
  // In a notebook's frame, following a fragment would load the notebook's own address.
  for (const link of all("a[href^='#']")) {
    link.onclick = (event) => {
      event.preventDefault();
      byId(link.hash.slice(1)).scrollIntoView();
    };
  }
  for (const scroller of all(".scroll")) {
    watchOverflow(scroller);
    oneTabStop(all(".long", scroller), () => ({ ArrowLeft: null, ArrowRight: null })); // each unfolds while it has the focus
  }
  let folded = [];
  addEventListener("beforeprint", () => {
    folded = all("details:not([open])");
    for (const details of folded) details.open = true;
  });
  addEventListener("afterprint", () => {
    for (const details of folded) details.open = false;
  });
}
