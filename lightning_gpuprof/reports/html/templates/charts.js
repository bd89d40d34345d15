// A chart is an element with data-chart, and its marks have data-tip. A mark tells its figures under the mouse, and
// while it has the focus, which the arrow keys move and a tap puts on the nearest mark.

const REACH_PX = 28; // a finger covers more than a thin mark
const WHOLE_TICK = 0.85; // of a time label's box, in the middle of which its text stands

// Above the height `y` where there is room, or else at the height `below`.
function showTip(mark, x, y, below = y + 40) {
  const tip = byId("tip");
  tip.hidden = false;
  tip.textContent = mark.dataset.tip;
  tip.style.left = "0"; // so that the screen's edge does not narrow it before it is measured
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - 4;
  const above = y - tip.offsetHeight - 10;
  tip.style.left = `${Math.max(4, Math.min(x - tip.offsetWidth / 2, rightmost))}px`;
  tip.style.top = `${above >= 4 ? above : below}px`;
}

function showTipOfFocus() {
  const mark = document.activeElement, box = mark.getBoundingClientRect();
  const middle = (Math.max(box.left, 0) + Math.min(box.right, innerWidth)) / 2; // of its part on the screen
  const lanes = mark.closest("#lanes"); // a tip above a lane would cover the others, and the zoom
  if (!mark.dataset.tip || box.bottom <= 0 || box.top >= innerHeight) byId("tip").hidden = true;
  else if (lanes) showTip(mark, middle, 0, Math.min(lanes.getBoundingClientRect().bottom + 2, innerHeight - 90));
  else showTip(mark, middle, box.top);
}

function distance(mark, x, y) {
  const box = mark.getBoundingClientRect();
  return Math.hypot(Math.max(box.left - x, 0, x - box.right), Math.max(box.top - y, 0, y - box.bottom));
}

function nearest(marks, x, y) {
  return marks.reduce((best, mark) => (distance(mark, x, y) < distance(best, x, y) ? mark : best));
}

// Up and down go to the nearest mark of the next row, where a chart has rows.
function rowKeys(marks, mark) {
  const boxOf = (other) => other.getBoundingClientRect();
  const { top, bottom, left, width } = boxOf(mark);
  const goToRowOf = (other) => () => {
    if (!other) return;
    const rowTop = boxOf(other).top;
    nearest(marks.filter((candidate) => boxOf(candidate).top === rowTop), left + width / 2, rowTop).focus();
  };
  const above = marks.findLast((other) => boxOf(other).bottom <= top), below = marks.find((other) => boxOf(other).top >= bottom);
  return mark.closest("svg") ? {} : { ArrowUp: goToRowOf(above), ArrowDown: goToRowOf(below) };
}

function setUpChart(chart) {
  const marks = all("[data-tip]", chart);
  if (!marks.length) return;
  if ("lastFirst" in chart.dataset) marks.reverse(); // what is drawn last lies on top, and matters most
  chart.setAttribute("role", "group");
  chart.setAttribute("aria-label", `${chart.dataset.chart}. The arrow keys move from mark to mark.`);
  for (const mark of marks) {
    mark.setAttribute("role", "img");
    mark.setAttribute("aria-label", mark.dataset.tip);
  }
  oneTabStop(marks, (mark) => ({ ...rowKeys(marks, mark), Escape: () => (byId("tip").hidden = true) }));
  chart.onclick = (event) => {
    const mark = event.target.closest("[data-tip]") ?? nearest(marks, event.clientX, event.clientY);
    if (distance(mark, event.clientX, event.clientY) > REACH_PX) return;
    mark.focus({ preventScroll: true });
    showTipOfFocus();
  };
}

// The mark that was chosen last goes to the middle and keeps its tip. With none, the middle of the view stays there.
function zoomTimeline(zoom) {
  const lanes = byId("lanes"), chosen = lanes.querySelector(".chosen");
  let middle = (lanes.scrollLeft + lanes.clientWidth / 2) / lanes.scrollWidth;
  if (chosen) middle = (parseFloat(chosen.style.left) + parseFloat(chosen.style.width) / 2) / 100;
  press(byId("zoom"), (option) => option.value === zoom);
  for (const ticks of all(".ticks", lanes)) ticks.hidden = ticks.dataset.zoom !== zoom;
  lanes.style.setProperty("--zoom", zoom);
  lanes.scrollLeft = middle * lanes.scrollWidth - lanes.clientWidth / 2;
  chosen?.focus({ preventScroll: true });
  remember("zoom", zoom);
}

function setUpTimeline(lanes) {
  lanes.addEventListener("focusin", ({ target }) => {
    if (!target.dataset.tip) return;
    lanes.querySelector(".chosen")?.classList.remove("chosen");
    target.classList.add("chosen");
  });
  // A time label that the edge cuts would read as another number.
  const edges = new IntersectionObserver((ticks) => {
    for (const { target, intersectionRatio } of ticks) target.style.opacity = intersectionRatio < WHOLE_TICK ? 0 : 1;
  }, { root: lanes, threshold: WHOLE_TICK });
  for (const tick of all(".ticks span", lanes)) edges.observe(tick);
  for (const option of byId("zoom").children) option.onclick = () => zoomTimeline(option.value);
  byId("longest")?.addEventListener("click", () => {
    lanes.closest("section").scrollIntoView({ block: "nearest" });
    lanes.querySelector("[data-longest]").focus();
  });
  if (recalled("zoom")) zoomTimeline(recalled("zoom"));
}

function setUpCharts() {
  all("[data-chart]").forEach(setUpChart);
  if (byId("lanes")) setUpTimeline(byId("lanes"));
  addEventListener("pointermove", (event) => {
    if (event.pointerType === "touch") return;
    const mark = event.target.closest?.("[data-tip]");
    if (mark) showTip(mark, event.clientX, event.clientY);
    else if (!byId("tip").hidden) showTipOfFocus();
  });
  addEventListener("focusin", showTipOfFocus);
  addEventListener("focusout", () => (byId("tip").hidden = true));
  addEventListener("scroll", () => byId("tip").hidden || showTipOfFocus(), { capture: true });
}
