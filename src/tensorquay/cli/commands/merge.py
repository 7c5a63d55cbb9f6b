"""``tensorquay merge``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import click

from tensorquay.checkpoint.lora import open_adapter
from tensorquay.checkpoint.merging import Tensors, average, has_mean
from tensorquay.cli import output
from tensorquay.cli.streaming import Job, job_options
from tensorquay.text import listing


def _numbers(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers such as 0.7,0.3.") from None


def _noting_copies(merge: Callable[..., Tensors]) -> Callable[..., Tensors]:
    """A counter is rightly copied, but quantised weights look just the same."""

    def noted(first: Tensors, *others: Tensors) -> Tensors:
        merged = merge(first, *others)
        if copied := [name for name, x in first.items() if x.size > 1 and not has_mean(x)]:
            output.notice(f"took {listing(copied)} from the first source: only floats are averaged")
        return merged

    return noted


@click.command("merge")
@click.argument("sources", nargs=-1, required=True)
@click.option("-o", "--output", "target", metavar="URI", required=True, help="Where to write.")
@click.option(
    "--weights",
    metavar="W,W,...",
    callback=_numbers,
    help="One for each source, scaled to add up to 1. Equal by default.",
)
@click.option("--lora", metavar="URI", help="Fold this PEFT adapter into the one source instead.")
@job_options
def command(
    sources: Sequence[str],
    target: str,
    weights: Sequence[float] | None,
    lora: str | None,
    **options: Any,
) -> None:
    """Average checkpoints, or fold a LoRA adapter into one, streamed in bounded memory.

    Tensors that have no mean, such as step counters, are taken from the first source.
    """
    job = Job(**options)
    if lora is None:
        if len(sources) < 2:
            raise click.UsageError("Give two or more sources, or one and --lora.")
        job.run(_noting_copies(average(sources, weights, job.dtype)), sources, target)
    elif len(sources) > 1 or weights is not None:
        raise click.UsageError("--lora takes one source, the base model, and no --weights.")
    else:
        adapter = open_adapter(lora)
        merge = functools.partial(adapter.merge, dtype=job.dtype)
        job.run(merge, [sources[0], adapter.weights_uri], target)
