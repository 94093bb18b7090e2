// Draws the view that the address names, and keeps a served page abreast of the store.
"use strict";

{
  const NAVIGATION = [
    ["Overview", "overview"],
    ["Trends", "trends", "workload"],
    ["Compare", "compare", "configs"],
    ["Findings", "findings"],
    ["Status", "grid"],
    ["Micro", "micro"],
  ];
  const POLL_MS = 10_000;
  const MOST_RELOADS = 3;
  const byId = (id) => document.getElementById(id);
  let drawing = 0;
  let lastPlace = "";

  function navigation() {
    return NAVIGATION.map(([label, ...names]) =>
      html(
        "a",
        { href: address.of(names[0]), id: `to-${names[0]}`, "aria-current": names.includes(address.view) && "page" },
        label,
      ),
    );
  }

  function welcome() {
    const step = (text, command) => [html("p", text), parts.command(command)];
    return {
      title: "No runs yet",
      content: parts.empty(
        "No runs yet",
        step("Measure a few small models, and they will appear here:", "speedtrap run smoke"),
        step("Or bring results from PyTorch's benchmark tools:", "speedtrap import PATH"),
        html("p.muted", "If your runs are elsewhere, start the dashboard with --store DIR."),
      ),
    };
  }

  function trouble(error) {
    if (!(error instanceof NotThere || error instanceof Outdated)) reportError(error);
    const advice = "Check that the server is still running, or that the whole exported folder was copied.";
    return {
      title: "Not shown",
      content: parts.empty("This view could not be shown", html("p", error.message), html("p.muted", advice)),
    };
  }

  async function compose() {
    if (!site || !byId("news").hidden) {
      await data.loadSite();
      byId("news").hidden = true;
      fill(byId("finder"), site.runs.length > 0 && filters.finder());
    }
    if (!site.runs.length) return welcome();
    const scope = new Scope(address.parameters);
    const { draw, unused = [] } = views.get(address.view) ?? views.get("overview");
    const empty = !scope.runs.length && !unused.includes("time");
    const view = empty ? { title: "No runs", content: parts.nothingSelected() } : await draw(scope);
    return { ...view, bar: filters.bar(scope, unused) };
  }

  async function composeCurrent() {
    for (let reloads = 0; ; reloads++) {
      try {
        return await compose();
      } catch (error) {
        if (!(error instanceof Outdated) || reloads === MOST_RELOADS) return trouble(error);
        byId("news").hidden = false;
      }
    }
  }

  /** Focus and scroll stay where they were while the reader stays on one view. */
  function place({ title, content, bar }) {
    const focused = document.activeElement?.id;
    const here = [address.view, address.get("workload"), address.get("id")].join();
    const problems = site?.problems.map((problem) => html("p.banner.warn", { role: "alert" }, problem));
    document.title = `${title} · speedtrap`;
    tooltip.hide();
    fill(byId("nav"), navigation());
    refill(byId("filters"), bar);
    refill(byId("main"), problems, content);
    if (here === lastPlace) byId(focused)?.focus({ preventScroll: true });
    else if (lastPlace) {
      scrollTo(0, 0);
      byId("landing")?.scrollIntoView({ block: "center" });
      byId("main").focus({ preventScroll: true });
    }
    lastPlace = here;
  }

  async function render() {
    const turn = ++drawing;
    byId("main").setAttribute("aria-busy", "true");
    const view = await composeCurrent();
    if (turn !== drawing) return;
    place(view);
    // Charts are drawn within the next frame, once they know their width.
    requestAnimationFrame(() => setTimeout(() => turn === drawing && byId("main").setAttribute("aria-busy", "false")));
  }

  async function poll() {
    if (!site?.live || document.hidden) return;
    const { isNewer, problem } = await data.news();
    fill(byId("stale"), problem && [html("strong", "This page is not up to date. "), problem]).hidden = !problem;
    if (!isNewer) return;
    byId("news").hidden = false;
    if (!site.runs.length) render();
  }

  addEventListener("hashchange", render);
  addEventListener("focus", poll);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, select")) return;
    event.preventDefault();
    byId("find")?.focus();
  });
  byId("news").addEventListener("click", render);
  byId("skip").addEventListener("click", () => byId("main").focus());
  setInterval(poll, POLL_MS);
  render().then(poll);
}
