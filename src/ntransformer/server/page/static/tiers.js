// The map of where the loaded model's weights are.

import { $, make, setTerms } from "./dom.js";
import { rate, size, tokens } from "./format.js";

const PLACES = { vram: "VRAM", ram: "RAM", offloaded: "RAM, on the CPU", disk: "Disk" };
const PIPES = { vram: "VRAM bandwidth", link: "the PCIe link", cpu: "the CPU", disk: "the disk" };

const place = (share) => (share.offloaded ? "offloaded" : share.tier);
let drawn = "";

/** `status` is null if the server gave none. */
export function showTiers(status) {
  const { model, loading, shares = [], bytes, bottleneck, predicted_tok_s: predicted, context, losses = [] } = status ?? {};
  const plan = JSON.stringify([!status, model, loading, shares, predicted]);
  if (plan === drawn) return;
  drawn = plan;

  $("map").replaceChildren(...rows(shares));
  $("losses").textContent = losses.join(" ");
  if (!model) {
    setTerms($("tiers"), []);
    setTerms($("plan"), [loading ? ["Loading", loading] : ["Model", status ? "none is loaded" : "not known"]]);
    return;
  }
  const offloaded = shares.reduce((sum, share) => sum + (share.offloaded ? share.nbytes : 0), 0);
  const totals = { ...bytes, ram: bytes.ram - offloaded, offloaded };
  setTerms($("tiers"), Object.keys(PLACES).filter((name) => totals[name] > 0).map((name) => [
    make("span", {}, make("span", { className: `swatch ${name}` }), PLACES[name]),
    size(totals[name]),
  ]));
  setTerms($("plan"), [
    ["Model", model],
    ["Bottleneck", PIPES[bottleneck] ?? bottleneck],
    ["Predicted, one request", `${rate(predicted)} tok/s`],
    ["Context", tokens(context)],
  ]);
}

/** A row for each kind of weight, a cell for each layer, and in it a part for each place. */
function rows(shares) {
  if (!shares.length) return [];
  const last = Math.max(...shares.map((share) => share.layer ?? 0));
  const ruler = make("div", { className: "ruler" }, make("span", {}, "0"), make("span", {}, last || ""));
  const kinds = [...Map.groupBy(shares, (share) => share.kind)].flatMap(([kind, ofKind]) => {
    const layers = [...Map.groupBy(ofKind, (share) => share.layer).values()];
    const cells = layers.map((parts) => make("div", { className: "cell" }, ...parts.map(part)));
    return [make("div", {}, kind), make("div", { className: "cells" }, ...cells)];
  });
  return [make("div", {}, "layer"), ruler, ...kinds];
}

function part(share) {
  const title = `${share.kind} ${share.layer ?? ""}: ${size(share.nbytes)} in ${PLACES[place(share)]}`;
  const element = make("div", { className: place(share), title });
  element.style.flexGrow = share.nbytes;
  return element;
}
