// The same digits and prefixes as units.py, for the table of layers, whose cells are made here.

const PREFIXES = ["", "k", "M", "G", "T", "P", "E"];
const ROUNDS_TO_ONE = 0.9995;

function threeDigits(value) {
  if (value >= 99.95) return value.toFixed(0);
  return value.toFixed(value >= 9.995 ? 1 : 2);
}

function percent(share) {
  if (share < 0.0005) return "<0.1%";
  return `${(share * 100).toFixed(share >= 0.0995 ? 0 : 1)}%`;
}

function seconds(value) {
  if (value >= ROUNDS_TO_ONE) return `${threeDigits(value)} s`;
  if (value >= ROUNDS_TO_ONE / 1e3) return `${threeDigits(value * 1e3)} ms`;
  return `${threeDigits(value * 1e6)} us`;
}

function scaled(value, unit) {
  const thousands = Math.floor(Math.log10(value / ROUNDS_TO_ONE) / 3);
  const power = Math.min(Math.max(thousands, 0), PREFIXES.length - 1);
  const isSmallCount = power === 0 && Number.isInteger(value);
  return `${isSmallCount ? value : threeDigits(value / 1000 ** power)} ${PREFIXES[power]}${unit}`.trim();
}

function format(value, unit) {
  if (value === null) return "-";
  if (value === 0) return "0";
  if (value < 0) return `-${format(-value, unit)}`;
  if (unit === "%") return percent(value);
  return unit === "s" ? seconds(value) : scaled(value, unit);
}
