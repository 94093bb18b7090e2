// Runs before the first paint, so that a dark page never flashes white.
"use strict";

{
  const KEY = "speedtrap-theme";
  const root = document.documentElement;
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

  // A browser may deny storage to a page on disk. The choice then lasts until the page is closed.
  const withStorage = (use) => {
    try {
      return use(localStorage);
    } catch {
      return null;
    }
  };

  const saved = withStorage((storage) => storage.getItem(KEY));
  if (saved) root.dataset.theme = saved;

  addEventListener("DOMContentLoaded", () => {
    document.getElementById("theme").addEventListener("click", () => {
      const isDark = root.dataset.theme ? root.dataset.theme === "dark" : systemIsDark.matches;
      root.dataset.theme = isDark ? "light" : "dark";
      withStorage((storage) => storage.setItem(KEY, root.dataset.theme));
    });
  });
}
