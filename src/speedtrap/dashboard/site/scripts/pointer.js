// Reading a chart with a mouse, a finger or the keyboard: hover, pick and zoom.
"use strict";

const tooltip = {
  show(content, x, y) {
    const box = fill(document.getElementById("tooltip"), content);
    box.hidden = false;
    const { width, height } = box.getBoundingClientRect();
    const left = x + width + 24 < innerWidth ? x + 16 : Math.max(8, x - width - 16);
    box.style.translate = `${left}px ${Math.max(8, Math.min(y, innerHeight - height - 8))}px`;
  },

  hide() {
    document.getElementById("tooltip").hidden = true;
  },

  about: (run) => [
    html("strong", format.runTime(run), " ", parts.badge(run.kind)),
    html("div.muted", run.name),
    html("div.muted", parts.revision(run)),
    run.events.map((event) => html("div.event-note", event)),
  ],
};

addEventListener("scroll", tooltip.hide, { passive: true });

/** Where the keyboard was, since picking and zooming draw the chart anew: {id, run, label, hasPicked}. */
let lastSpot = {};

/** `runs` are those that have a point. A spot is {line, run, y}, and `describe` takes one. */
function followPointer({ element, runs, spots, metric, x, top, bottom, describe }) {
  const DRAG_PIXELS = 8;
  const REACH_PIXELS = 10;
  const HOLD_MS = 400;
  const cursor = element.appendChild(svg("path.cursor"));
  const brush = element.appendChild(svg("path.brush"));
  const spotsOf = groupBy(spots, (spot) => spot.run);
  const offset = (event) => event.clientX - element.getBoundingClientRect().left;
  const least = (items, cost) => items.reduce((best, item) => (cost(item) < cost(best) ? item : best));
  const runAt = (pixel) => least(runs, (run) => Math.abs(x(run.time) - pixel));
  const spotIn = (run, isWanted) => spotsOf.get(run).find(({ line }) => isWanted(line)) ?? spotsOf.get(run)[0];
  const isChosen = (line) => line.config && parts.cellKey(line) === address.get("cell") && !line.isEager;
  let current =
    lastSpot.id === element.id && spotsOf.has(lastSpot.run)
      ? spotIn(lastSpot.run, (line) => line.label === lastSpot.label)
      : spotIn(picks.runs().findLast((run) => spotsOf.has(run)) ?? runs.at(-1), isChosen);
  let dragFrom = null;
  let holdsFrom = Infinity;

  /** A mark under the pointer wins over the run that is nearest in time, or a weekly dot could hardly be hit. */
  function spotAt(event) {
    const [left, down] = [offset(event), event.clientY - element.getBoundingClientRect().top];
    const distance = (spot) => Math.hypot(x(spot.run.time) - left, spot.y - down);
    const nearest = least(spots, distance);
    return distance(nearest) < REACH_PIXELS ? nearest : least(spotsOf.get(runAt(left)), distance);
  }

  function hover(spot) {
    current = spot;
    const [box, pixel] = [element.getBoundingClientRect(), x(spot.run.time)];
    cursor.setAttribute("d", `M${pixel} ${top}V${bottom}`);
    tooltip.show([tooltip.about(spot.run), describe(spot)], box.left + pixel, box.top + top);
  }

  function leave() {
    dragFrom = null;
    [cursor, brush].forEach((each) => each.removeAttribute("d"));
    tooltip.hide();
  }

  function zoom(first, last) {
    const spell = (run) =>
      last.time - first.time > 3 * DAY ? format.isoDate(run.time) : new Date(run.time).toISOString().slice(0, 19);
    if (first !== last) address.change({ days: "", run: "", from: spell(first), to: spell(last) });
  }

  const neighbour = (steps) => runs[Math.max(0, Math.min(runs.length - 1, runs.indexOf(current.run) + steps))];
  const goTo = (run) => hover(spotIn(run, (line) => line.label === current.line.label));
  const pick = (spot) => picks.toggle(spot.run, spot.line, metric);
  const quarter = Math.ceil(runs.length / 4);

  function changeLine(steps) {
    const alike = spotsOf.get(current.run);
    hover(alike.at((alike.indexOf(current) + steps) % alike.length));
  }

  const keys = {
    ArrowLeft: () => goTo(neighbour(-1)),
    ArrowRight: () => goTo(neighbour(1)),
    ArrowUp: () => changeLine(-1),
    ArrowDown: () => changeLine(1),
    Home: () => goTo(runs[0]),
    End: () => goTo(runs.at(-1)),
    Enter: () => pick(current),
    " ": () => pick(current),
    "+": () => zoom(neighbour(-quarter), neighbour(quarter)),
    "-": () => address.change({ from: "", to: "" }),
    Escape: leave,
  };

  /** A finger that rests is reading, and from then on neither picks nor zooms. */
  function noticeHold(event) {
    if (event.timeStamp > holdsFrom) dragFrom = null;
    else if (Math.abs(offset(event) - dragFrom) >= DRAG_PIXELS) holdsFrom = Infinity;
  }

  Object.assign(element, {
    onpointerdown(event) {
      if (event.button) return;
      dragFrom = offset(event);
      holdsFrom = event.pointerType === "touch" ? event.timeStamp + HOLD_MS : Infinity;
      element.setPointerCapture(event.pointerId);
      hover(spotAt(event));
    },
    onpointermove(event) {
      noticeHold(event);
      if (dragFrom !== null) brush.setAttribute("d", `M${dragFrom} ${top}H${offset(event)}V${bottom}H${dragFrom}z`);
      hover(spotAt(event));
    },
    onpointerup(event) {
      noticeHold(event);
      if (dragFrom === null) return;
      const ends = [dragFrom, offset(event)].sort((a, b) => a - b);
      leave();
      if (ends[1] - ends[0] < DRAG_PIXELS) pick(spotAt(event));
      else zoom(...ends.map(runAt));
    },
    onpointerleave: leave,
    onpointercancel: leave,
    onblur: leave,
    onfocus: () => element.matches(":focus-visible") && hover(current),
    onkeydown(event) {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      // The picks' bar is at the end of the page, and is what comes next after a second pick.
      const next = event.key === "Tab" && !event.shiftKey && lastSpot.hasPicked && document.getElementById("to-picks");
      lastSpot.hasPicked = false;
      if (!next && !Object.hasOwn(keys, event.key)) return;
      event.preventDefault();
      if (next) return next.focus();
      keys[event.key]();
      const hasPicked = ["Enter", " "].includes(event.key);
      lastSpot = { id: element.id, run: current.run, label: current.line.label, hasPicked };
    },
  });
  if (element.matches(":focus-visible")) hover(current);
}
