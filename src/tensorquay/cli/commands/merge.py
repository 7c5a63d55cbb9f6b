"""``tensorquay merge``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import click

from tensorquay.checkpoint.lora import open_adapter
from tensorquay.checkpoint.merging import Tensors, average, has_mean
from tensorquay.checkpoint.opening import OpenCheckpoint, open_tensors
from tensorquay.cli import output
from tensorquay.cli.streaming import Job, job_options
from tensorquay.text import listing


def _weights(context: click.Context, option: click.Parameter, text: str | None) -> list[float]:
    if text is None:
        return []
    try:
        weights = [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers such as 0.7,0.3.") from None
    total = sum(weights)
    # 0.1 + 0.2 - 0.3 is not quite zero, and scaling by that would give nonsense.
    if not math.isfinite(total) or abs(total) <= 1e-12 * max(map(abs, weights), default=0):
        raise click.BadParameter("they must be finite, and not add up to zero.")
    return weights


@click.command("merge")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("-o", "--output", "target", metavar="URI", required=True, help="Where to write.")
@click.option(
    "--weights",
    metavar="W,W,...",
    callback=_weights,
    help="One for each source, scaled to add up to 1. Equal by default.",
)
@click.option("--lora", metavar="URI", help="Fold this PEFT adapter into the one source instead.")
@job_options
def command(
    sources: Sequence[str], target: str, weights: Sequence[float], lora: str | None, **options: Any
) -> None:
    """Average checkpoints, or fold a LoRA adapter into one.

    It streams in bounded memory. Tensors are chosen and renamed in each source, and then merged.
    Those that have no mean, such as step counters, are taken from the first source.
    """
    job = Job(**options)

    def mean(*checkpoints: OpenCheckpoint) -> Tensors:
        merged = average(checkpoints, weights or [1.0] * len(sources), job.dtype)
        # A counter is rightly copied, but quantised weights look just the same.
        if copied := [name for name, x in merged.items() if x.size > 1 and not has_mean(x)]:
            output.notice(f"took {listing(copied)} from the first source: only floats are averaged")
        return merged

    if lora is None:
        if len(sources) < 2:
            raise click.UsageError("Give two or more sources, or one and --lora.")
        if weights and len(weights) != len(sources):
            raise click.UsageError(f"There are {len(weights)} weights for {len(sources)} sources.")
        job.run(mean, sources, target)
    elif len(sources) > 1 or weights:
        raise click.UsageError("--lora takes one source, the base model, and no --weights.")
    else:
        adapter = open_adapter(lora)
        with open_tensors(adapter.weights_uri) as factors:
            job.run(lambda base: adapter.merge(base, factors, job.dtype), sources, target)
