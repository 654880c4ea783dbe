// The two side panels are columns where there is room, and popovers where there is none.

import { $ } from "./dom.js";

/** As in layout.css. */
const ROOM = { sidebar: "(min-width: 52rem)", panel: "(min-width: 72rem)" };

for (const [id, query] of Object.entries(ROOM)) {
  const room = matchMedia(query);
  room.onchange = () => ($(id).popover = room.matches ? null : "auto");
  room.onchange();
  $(id).ontoggle = () => {
    document.querySelector("main").classList.toggle("covered", Boolean(document.querySelector(":popover-open")));
  };
}

export function openDrawer(id) {
  if ($(id).popover) $(id).togglePopover(true);
}

export function closeDrawer(id) {
  if ($(id).popover) $(id).togglePopover(false);
}
