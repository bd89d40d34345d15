// A table that is larger than the screen. Its names and headings stay in view, and no number shows in part: it scrolls
// by whole columns, and the one that the right edge cuts is covered.

const FADE_PX = 28; // over a column of text, of which a part is still worth reading

function setUpTable(scroller) {
  const table = scroller.querySelector("table");
  const [frame, cover, spacer] = ["frame", "cover", "spacer"].map((className) => element("div", className));
  const namesWidth = () => table.tHead.lastElementChild.firstElementChild.offsetWidth;
  const columns = () => [...table.tHead.lastElementChild.children].slice(1);
  const viewRight = () => scroller.getBoundingClientRect().left + scroller.clientWidth;
  const firstCut = () => columns().find((column) => column.getBoundingClientRect().right > viewRight() + 1);
  const setLength = (node, name, pixels) => node.style.setProperty(name, `${pixels}px`);

  const more = button("more columns →", () => {
    const room = scroller.clientWidth - namesWidth(), inView = viewRight() - firstCut().getBoundingClientRect().left;
    scroller.scrollBy({ left: inView < room - 1 ? room - inView : room });
  });
  more.className = "more";
  more.tabIndex = -1; // the arrow keys scroll the table itself
  scroller.before(more, frame);
  frame.append(scroller, cover);
  scroller.append(spacer);

  // Room after the last column lets the scrolling end at a column's edge.
  function measure() {
    const end = table.getBoundingClientRect().right, room = scroller.clientWidth - namesWidth();
    const tails = columns().map((column) => end - column.getBoundingClientRect().left);
    more.hidden = table.offsetWidth - scroller.clientWidth < 2;
    setLength(spacer, "width", more.hidden ? 0 : room - (tails.find((tail) => tail <= room) ?? room));
    setLength(scroller, "scroll-padding-top", table.tHead.offsetHeight);
    setLength(table.tHead, "--names", namesWidth());
    coverCutColumn();
    keepHeadingsInView();
  }

  function coverCutColumn() {
    const cut = firstCut();
    frame.classList.toggle("goes-on", cut !== undefined);
    scroller.classList.toggle("scrolled", scroller.scrollLeft > 0);
    if (!cut) return;
    const inView = viewRight() - cut.getBoundingClientRect().left;
    const isWorthReading = cut.classList.contains("text") || inView >= scroller.clientWidth - namesWidth() - 1;
    cover.classList.toggle("fade", isWorthReading);
    setLength(cover, "width", isWorthReading ? FADE_PX : inView);
    setLength(cover, "right", scroller.offsetWidth - scroller.clientWidth);
    setLength(cover, "height", scroller.clientHeight);
  }

  // Sticky headings follow only the table's own scrolling, not the page's.
  function keepHeadingsInView() {
    setLength(table.tHead, "top", Math.max(0, -scroller.getBoundingClientRect().top));
  }

  scroller.addEventListener("scroll", coverCutColumn);
  addEventListener("scroll", keepHeadingsInView);
  const sizes = new ResizeObserver(() => requestAnimationFrame(measure));
  sizes.observe(scroller);
  sizes.observe(table);
  measure();
  // A long name unfolds while it has the focus. Left and right go on scrolling the table.
  oneTabStop(all(".long, [data-layer]", scroller), () => ({ ArrowLeft: null, ArrowRight: null }));
}
