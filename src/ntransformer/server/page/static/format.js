// Numbers, as the page words them.

export const count = (value) => value.toLocaleString("en");

export const tokens = (value) => `${count(value)} ${value === 1 ? "token" : "tokens"}`;

export const rate = (value) => value.toFixed(value >= 100 || !value ? 0 : value >= 10 ? 1 : 2);

export function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  return bytes >= 2 ** 20 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${Math.ceil(bytes / 2 ** 10)} KiB`;
}
