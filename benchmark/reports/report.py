"""Judges groups of runs, prints the result and writes its files."""

import argparse
import base64
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ..common.layout import write_json
from ..common.tables import Table, escape_markdown, plain
from ..reading.filters import Experiment
from ..reading.groups import Groups
from ..stats.aggregate import interquartile_means
from ..stats.verdicts import EXIT_CODES, compare_groups, worst
from . import figures, summaries

RESAMPLES = 2000


class Report:
    def __init__(self, groups: Groups, pairs: list[tuple[Experiment, Experiment]], args: argparse.Namespace) -> None:
        self.groups, self.args, unit = groups, args, args.time_unit
        tolerances = {"return": args.return_tolerance, "runtime": args.runtime_tolerance}
        self.comparisons = [compare_groups(groups, *pair, tolerances, args.paired) for pair in pairs]
        self.outcome = worst([comparison.outcome() for comparison in self.comparisons]) if pairs else None
        self.aggregates = interquartile_means(groups, args.rolling, RESAMPLES)
        self.verdict_tables = [summaries.verdict_table(comparison, unit) for comparison in self.comparisons]
        self.tables: dict[str, Table] = {
            "returns": summaries.return_table(groups, args.ylabel, args.metric_last_n_average_window),
            "runtimes": summaries.runtime_table(groups, unit),
            "average": summaries.average_runtime_table(groups, unit),
            "aggregate": summaries.aggregate_table(self.aggregates),
            "differences": summaries.difference_table(groups),
            "left_out": summaries.left_out_table(groups),
            "warnings": summaries.warning_table(groups),
        }

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.outcome] if self.args.check and self.outcome else 0

    @property
    def headline(self) -> str:
        return f"Verdict: {self.outcome or 'none, since there is no candidate to compare with a baseline'}"

    def print(self) -> None:
        """Ends with the verdict, where a terminal's reader looks first."""
        for table in self.tables.values():
            if table.rows:
                print(table.text())
        for comparison, table in zip(self.comparisons, self.verdict_tables, strict=True):
            print(table.text(), *(f"Failed or missing: {plain(gap)}\n" for gap in comparison.gaps), sep="\n", end="\n")
        print(self.headline)

    def write(self) -> None:
        stem = self.args.output_filename
        Path(stem).parent.mkdir(parents=True, exist_ok=True)
        write_json(Path(f"{stem}.json"), self._json())
        runtimes = summaries.runtime_means(self.groups, self.args.time_unit)
        for suffix, table in (("", self.tables["returns"]), ("_runtimes", runtimes)):
            unnamed = Table(table.title, ["", *table.header[1:]], table.rows)  # as openrlbenchmark writes it
            Path(f"{stem}{suffix}.md").write_text(unnamed.markdown(), encoding="utf-8")
            Path(f"{stem}{suffix}.csv").write_text(unnamed.csv(), encoding="utf-8")
        with figures.naming_missing_glyphs():
            images = self._write_figures()
        print(f"Wrote the tables, figures and verdicts to {stem}*")
        if self.args.report:
            self._write_pages(images)

    def _write_figures(self) -> dict[str, str]:
        """Returns what the page shows, as SVG in base 64."""
        groups, args, images = self.groups, self.args, {}
        drawings: dict[
            str, tuple[Callable[[], Figure], str | None]
        ] = {  # each with its files' suffix, if it gets files
            "steps": (lambda: figures.curves(groups, args, against_time=False), ""),
            "time": (lambda: figures.curves(groups, args, against_time=True), "-time"),
            "aggregate": (lambda: figures.interquartile(self.aggregates), "_aggregate" if args.rliable else None),
            "seeds": (lambda: figures.seeds(groups, args), None),
        }
        for name, (draw, suffix) in drawings.items():
            if suffix is None and not args.report:
                continue
            files = figures.render(draw(), ["svg"] if suffix is None else ["png", "pdf", "svg"])
            images[name] = base64.b64encode(files["svg"]).decode()
            if suffix is not None:
                for extension, content in files.items():
                    Path(f"{args.output_filename}{suffix}.{extension}").write_bytes(content)
        return images

    def _write_pages(self, images: dict[str, str]) -> None:
        pages = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
            autoescape=jinja2.select_autoescape(["html"]),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        pages.filters["text"] = escape_markdown
        seeds = summaries.seed_table(self.groups, self.args.time_unit)
        paths = {"html": f"{self.args.output_filename}.html", "md": f"{self.args.output_filename}_report.md"}
        for extension, path in paths.items():
            page = pages.get_template(f"report.{extension}").render(report=self, images=images, seeds=seeds)
            Path(path).write_text(page, encoding="utf-8", errors="replace")  # a name may not be UTF-8
        print(f"Report: {paths['html']}, and {paths['md']} for a pull request")

    @property
    def method(self) -> str:
        returns, runtimes = self.args.return_tolerance.describe(), self.args.runtime_tolerance.describe(" s")
        return (
            f"Verdicts take each run's mean over the last tenth of its steps; the table of means takes its last "
            f"{self.args.metric_last_n_average_window} episodes, as openrlbenchmark does. "
            f"A regression is worse by more than the "
            f"tolerance ({returns} in return, {runtimes} in runtime) across its whole interval over "
            f"{'paired ' if self.args.paired else ''}seeds. Pooled intervals are at 95%, and the environments' "
            f"intervals hold together at 95%."
        )

    def _json(self) -> dict[str, Any]:
        left_out = self.tables["left_out"].rows
        return {
            "verdict": self.outcome,
            "verdicts": [asdict(verdict) for comparison in self.comparisons for verdict in comparison.verdicts],
            "pooled": [asdict(verdict) for comparison in self.comparisons for verdict in comparison.pooled],
            "failed_or_missing": [
                {"experiment": comparison.candidate.label, "problem": gap}
                for comparison in self.comparisons
                for gap in comparison.gaps
            ],
            "left_out": [dict(zip(("experiment", "env_id", "run", "reason"), row, strict=True)) for row in left_out],
            "iqm": [{"experiment": e.label, **aggregate._asdict()} for e, aggregate in self.aggregates.items()],
        }
