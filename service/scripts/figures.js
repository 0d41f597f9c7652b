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
  return drift.snr_db >= IDENTICAL_DB ? "identical" : `${drift.snr_db.toFixed(1)} dB`;
}
