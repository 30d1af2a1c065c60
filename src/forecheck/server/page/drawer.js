// On a narrow screen the sidebar opens in a modal dialog, so that neither a tap nor the focus reaches the page beneath.

import { find } from "./elements.js";

const drawer = find("#drawer");
const sidebar = find("#sidebar");
const opener = find("#open-sidebar");

opener.addEventListener("click", () => {
  drawer.append(sidebar);
  drawer.showModal();
});
drawer.addEventListener("click", ({ target }) => {
  // A click on the backdrop has the dialog itself as its target.
  if (target === drawer || target.closest("a[href]")) drawer.close();
});
drawer.addEventListener("close", () => drawer.open || document.body.prepend(sidebar));
// The button is hidden once the screen is wide enough for the sidebar, as when a tablet is turned.
addEventListener("resize", () => opener.checkVisibility() || drawer.close());
