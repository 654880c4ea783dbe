// Limits how often a reply's tokens cause work.

/** Drawing may take one part in this many of the time, so typing and scrolling stay quick. */
const SHARE = 4;

/** Makes a function that asks for `draw` in a coming frame. */
export function paced(draw) {
  let isAsked = false, notBefore = 0;
  const frame = () => {
    const began = performance.now();
    if (began < notBefore) return requestAnimationFrame(frame);
    isAsked = false;
    draw();
    notBefore = began + SHARE * (performance.now() - began);
  };
  return () => {
    if (!isAsked) requestAnimationFrame(frame);
    isAsked = true;
  };
}

/** Makes a function that asks for `work` within that many milliseconds. */
export function throttled(work, milliseconds) {
  let timer = 0;
  return () => {
    timer ||= setTimeout(() => {
      timer = 0;
      work();
    }, milliseconds);
  };
}
