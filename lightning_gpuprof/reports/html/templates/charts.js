// A chart is an element with data-chart, and its marks have data-tip. A mark tells its figures under the mouse, and
// while it has the focus, which the arrow keys move and a tap puts on the nearest mark.

const REACH_PX = 28; // a finger covers more than a thin mark

function showTip(mark, x, y) {
  const tip = byId("tip");
  tip.hidden = false;
  tip.textContent = mark.dataset.tip;
  tip.style.left = "0"; // so that the screen's edge does not narrow it before it is measured
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - 4;
  const above = y - tip.offsetHeight - 10;
  tip.style.left = `${Math.max(4, Math.min(x - tip.offsetWidth / 2, rightmost))}px`;
  tip.style.top = `${above >= 4 ? above : y + 40}px`;
}

function showTipOfFocus() {
  const mark = document.activeElement, box = mark.getBoundingClientRect();
  if (mark.dataset.tip && box.bottom > 0 && box.top < innerHeight) showTip(mark, box.left + box.width / 2, box.top);
  else byId("tip").hidden = true;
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

// The middle of what is in view stays in the middle.
function zoomTimeline(chosen) {
  const lanes = byId("lanes"), middle = (lanes.scrollLeft + lanes.clientWidth / 2) / lanes.scrollWidth;
  press(chosen.parentNode, (option) => option === chosen);
  lanes.style.setProperty("--zoom", chosen.value);
  lanes.scrollLeft = middle * lanes.scrollWidth - lanes.clientWidth / 2;
}

function setUpCharts() {
  for (const option of all("#zoom button")) option.onclick = () => zoomTimeline(option);
  all("[data-chart]").forEach(setUpChart);
  addEventListener("pointermove", (event) => {
    if (event.pointerType === "touch") return;
    const mark = event.target.closest?.("[data-tip]");
    if (mark) showTip(mark, event.clientX, event.clientY);
    else byId("tip").hidden = true;
  });
  addEventListener("focusin", showTipOfFocus);
  addEventListener("focusout", () => (byId("tip").hidden = true));
  addEventListener("scroll", () => byId("tip").hidden || showTipOfFocus(), { capture: true });
}
