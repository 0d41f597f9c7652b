// A report's figures in words, as in figures.py.

const INFINITE = 1e300, IDENTICAL_DB = 400;

function figure(value) {
  if (value >= INFINITE) return "infinite";
  const rounded = Number(value.toPrecision(3));
  return rounded && (rounded < 1e-4 || rounded >= 1e3) ? rounded.toExponential() : String(rounded);
}

function agreement(drift) {
  if (!drift) return "not compared";
  if (drift.max_abs >= INFINITE) return "not finite";
  return decibels(drift.snr_db);
}

function decibels(snr) {
  if (Math.abs(snr) >= IDENTICAL_DB) return snr > 0 ? "identical" : "nothing alike";
  return `${snr.toFixed(1)} dB`;
}
