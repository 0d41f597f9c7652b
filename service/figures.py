"""How a report's figures are put into words, the same on a page and in a terminal."""

from collections.abc import Sequence

from nodewise.engine.deployment import Deployment
from nodewise.engine.report.schema import SNR_LIMIT_DB, UNBOUNDED, CodeSource, Drift, NodeReport

GRAVEST_FIRST = ("wrong", "unchecked", "ambiguous", "random")


def figure(value: float) -> str:
    return "infinite" if value >= UNBOUNDED else f"{value:.3g}"


def agreement(drift: Drift | None) -> str:
    if drift is None:
        return "not compared"
    return "not finite" if drift.max_abs >= UNBOUNDED else decibels(drift.snr_db)


def decibels(snr_db: float) -> str:
    if abs(snr_db) >= SNR_LIMIT_DB:
        return "identical" if snr_db > 0 else "nothing alike"
    return f"{snr_db:.1f} dB"


def in_code(source: CodeSource | None) -> str:
    """Empty if nothing is known. The file and line are written as editors and terminals link them."""
    if source is None:
        return ""
    module = f"module {source.module}" if source.module else "the root module" * (source.module is not None)
    place = source.file and (f"{source.file}:{source.line}" if source.line else source.file)
    return ", ".join(filter(None, (module, place)))


def needing_attention(nodes: Sequence[NodeReport]) -> list[NodeReport]:
    return sorted((node for node in nodes if node.status != "ok"), key=lambda node: GRAVEST_FIRST.index(node.status))


def settings(deployment: Deployment | None) -> str:
    if deployment is None:
        return "not run"
    words = [f"optimisation level {deployment.level}"]
    words += [f"without {name}" for name in deployment.disabled_optimizers]
    words += [f"{key}={value}" for key, value in (deployment.session_config | deployment.provider_options).items()]
    words += [f"in {deployment.precision}"] if deployment.precision else []
    return ", ".join(words + ([] if deployment.memory_reuse else ["no memory reuse"]))
