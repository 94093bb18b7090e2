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

/** `plot` is {element, runs, x, top, bottom, describe(run)}; `runs` are those that have a point. */
function followPointer({ element, runs, x, top, bottom, describe }) {
  const DRAG_PIXELS = 8;
  const cursor = element.appendChild(svg("path.cursor"));
  const brush = element.appendChild(svg("path.brush"));
  const offset = (event) => event.clientX - element.getBoundingClientRect().left;
  const distance = (run, pixel) => Math.abs(x(run.time) - pixel);
  const nearest = (pixel) => runs.reduce((best, run) => (distance(run, pixel) < distance(best, pixel) ? run : best));
  let current = picks.runs().findLast((run) => runs.includes(run)) ?? runs.at(-1);
  let dragFrom = null;

  function hover(run) {
    current = run;
    const box = element.getBoundingClientRect();
    cursor.setAttribute("d", `M${x(run.time)} ${top}V${bottom}`);
    tooltip.show([tooltip.about(run), describe(run)], box.left + x(run.time), box.top + top);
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

  const neighbour = (steps) => runs[Math.max(0, Math.min(runs.length - 1, runs.indexOf(current) + steps))];
  const quarter = Math.ceil(runs.length / 4);
  const keys = {
    ArrowLeft: () => hover(neighbour(-1)),
    ArrowRight: () => hover(neighbour(1)),
    Home: () => hover(runs[0]),
    End: () => hover(runs.at(-1)),
    Enter: () => picks.toggle(current),
    " ": () => picks.toggle(current),
    "+": () => zoom(neighbour(-quarter), neighbour(quarter)),
    "-": () => address.change({ from: "", to: "" }),
    Escape: leave,
  };

  Object.assign(element, {
    onpointerdown(event) {
      if (event.button) return;
      dragFrom = offset(event);
      element.setPointerCapture(event.pointerId);
      hover(nearest(dragFrom));
    },
    onpointermove(event) {
      if (dragFrom !== null) brush.setAttribute("d", `M${dragFrom} ${top}H${offset(event)}V${bottom}H${dragFrom}z`);
      hover(nearest(offset(event)));
    },
    onpointerup(event) {
      if (dragFrom === null) return;
      const ends = [dragFrom, offset(event)].sort((a, b) => a - b);
      leave();
      if (ends[1] - ends[0] < DRAG_PIXELS) picks.toggle(nearest(ends[0]));
      else zoom(...ends.map(nearest));
    },
    onpointerleave: leave,
    onpointercancel: leave,
    onblur: leave,
    onfocus: () => element.matches(":focus-visible") && hover(current),
    onkeydown(event) {
      if (!Object.hasOwn(keys, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      keys[event.key]();
    },
  });
}
