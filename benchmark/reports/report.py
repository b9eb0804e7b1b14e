"""Judges groups of runs, prints the result and writes its files."""

import argparse
import base64
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from ..common.run_files import write_json
from ..common.table_formats import Table, escape_markdown, plain
from ..reading.filters import Experiment
from ..reading.select_runs import Groups
from ..stats.metrics import LAST_TENTH, Metric, name_metrics
from ..stats.tolerance import DEFAULT, Tolerance
from ..stats.verdicts import EXIT_CODES, compare_groups, worst
from . import figures, latex, tables
from .math_labels import formulas_in
from .metric_section import MetricSection


def _tolerances(metrics: list[Metric], args: argparse.Namespace) -> dict[str, Tolerance]:
    """Rates have their own. Of the rest, a share suits all, and an amount is for the return, or else the first."""
    names, given = [metric.name for metric in metrics if not metric.is_rate], args.return_tolerance
    main = ["return"] if "return" in names else names[:1]
    logged = {metric.name: args.success_tolerance for metric in metrics}
    logged |= {name: given if given.relative or name in main else DEFAULT for name in names}
    return logged | ({"runtime": args.runtime_tolerance} if args.runtime_tolerance else {})


class Report:
    def __init__(
        self,
        groups: Groups,
        pairs: list[tuple[Experiment, Experiment]],
        args: argparse.Namespace,
        more_groups: Sequence[Groups] = (),
    ) -> None:
        """`groups` holds the first metric, and `more_groups` the others."""
        self.groups, self.args, unit = groups, args, args.time_unit
        all_groups = [groups, *more_groups]
        metrics = name_metrics(all_groups, args.lower_is_better)
        self.tolerances = _tolerances(metrics, args)
        self.comparisons = [compare_groups(groups, *pair, self.tolerances, args.paired, metrics) for pair in pairs]
        self.outcome = worst([comparison.outcome() for comparison in self.comparisons]) if pairs else None
        self.sections = [MetricSection(metric, metric is metrics[0], args) for metric in metrics]
        self.aggregates = self.sections[0].aggregates
        self.verdict_tables = [tables.verdict_table(comparison, unit) for comparison in self.comparisons]
        self.tables: dict[str, Table] = {
            **{f"returns{section.suffix}": section.means for section in self.sections},
            "runtimes": tables.runtime_table(groups, unit),
            "average": tables.average_runtime_table(groups, unit),
            **{f"aggregate{section.suffix}": section.aggregate for section in self.sections},
            "differences": tables.difference_table(groups),
            "left_out": tables.merged(list(map(tables.left_out_table, all_groups))),
            "warnings": tables.merged(list(map(tables.warning_table, all_groups))),
        }

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.outcome] if self.args.check and self.outcome else 0

    @property
    def headline(self) -> str:
        return f"Verdict: {self.outcome or 'none, since there is no candidate to compare with a baseline'}"

    def print(self) -> None:
        """Ends with the ranking and the verdict, where a terminal's reader looks first."""
        for table in self.tables.values():
            if table.rows:
                print(table.text())
        for comparison, table in zip(self.comparisons, self.verdict_tables, strict=True):
            print(table.text(), *(f"Failed or missing: {plain(gap)}\n" for gap in comparison.gaps), sep="\n", end="\n")
        for section in self.sections:
            if section.ranking.rows:
                print(section.ranking.text())
        print(self.headline)

    def write(self) -> None:
        stem = self.args.output_filename
        Path(stem).parent.mkdir(parents=True, exist_ok=True)
        write_json(Path(f"{stem}.json"), self._json())
        self._write_openrlbenchmarks_tables()
        self._write_latex()
        with figures.naming_missing_glyphs():
            images = {section.suffix: self._write_figures(section) for section in self.sections}
        print(f"Wrote the tables, figures and verdicts to {stem}*")
        if self.args.report:
            self._write_pages(images)

    def _write_openrlbenchmarks_tables(self) -> None:
        """These keep its names, its layout and its definition of a run's return."""
        stem, window = self.args.output_filename, self.args.metric_last_n_average_window
        metrics = {section.suffix: section.metric for section in self.sections}
        by_suffix = {key: tables.last_rows_table(each.groups, each.window(window)) for key, each in metrics.items()}
        by_suffix["_runtimes"] = tables.runtime_means(self.groups, self.args.time_unit)
        for suffix, table in by_suffix.items():
            unnamed = Table(table.title, ["", *table.header[1:]], table.rows)
            Path(f"{stem}{suffix}.md").write_text(unnamed.markdown(), encoding="utf-8")
            Path(f"{stem}{suffix}.csv").write_text(unnamed.csv(), encoding="utf-8")
        first = self.sections[0]
        rows = f"last {window} {first.rows}" if first.span == LAST_TENTH else first.span
        print(f"{stem}.md and {stem}.csv follow openrlbenchmark, and take each run's mean over its {rows}")

    def _write_latex(self) -> None:
        """A table without rows gets no file, and loses any that an earlier report left."""
        by_suffix = {
            f"_{name}": self.tables[name] for name in ("runtimes", "average", "differences", "left_out", "warnings")
        }
        for section in self.sections:
            own = {
                "": section.means,
                "_aggregate": section.aggregate,
                "_ranking": section.ranking,
                "_seeds": section.seeds,
            }
            by_suffix |= {section.suffix + name: table for name, table in own.items()}
        by_suffix["_verdicts"] = tables.all_verdicts_table(self.comparisons, self.args.time_unit)
        labels = [experiment.label for experiment in self.groups] + [section.title for section in self.sections]
        formulas = {formula for label in labels for formula in formulas_in(label)}
        for suffix, table in by_suffix.items():
            path = Path(f"{self.args.output_filename}{suffix}.tex")
            if table.rows:
                path.write_text(latex.tabular(table, formulas), encoding="utf-8")
            else:
                path.unlink(missing_ok=True)

    def _write_figures(self, section: MetricSection) -> dict[str, str]:
        """Returns what the page shows, as SVG in base 64."""
        images = {}
        for name, (draw, suffix) in section.drawings().items():
            if suffix is None and not self.args.report:
                continue
            files = figures.render(draw(), ["svg"] if suffix is None else ["png", "pdf", "svg"])
            images[name] = base64.b64encode(files["svg"]).decode()
            if suffix is not None:
                for extension, content in files.items():
                    Path(f"{self.args.output_filename}{suffix}.{extension}").write_bytes(content)
        return images

    def _write_pages(self, images: dict[str, dict[str, str]]) -> None:
        pages = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
            autoescape=jinja2.select_autoescape(["html"]),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        pages.filters["text"] = escape_markdown
        pages.filters["heading"] = lambda name: name.capitalize() if name in ("return", "runtime") else name
        paths = {"html": f"{self.args.output_filename}.html", "md": f"{self.args.output_filename}_report.md"}
        for extension, path in paths.items():
            page = pages.get_template(f"report.{extension}").render(report=self, images=images)
            Path(path).write_text(page, encoding="utf-8", errors="replace")  # A name may not be UTF-8.
        print(f"Report: {paths['html']}, and {paths['md']} for a pull request")

    @property
    def method(self) -> str:
        tolerances = ", ".join(
            f"{tolerance.describe(' s' if name == 'runtime' else '')} in {name}"
            for name, tolerance in self.tolerances.items()
        )
        shared = " The logged metrics share that risk, so each one's intervals are wider." * (len(self.sections) > 1)
        others = "".join(f", and for {s.metric.name} its {s.span}" for s in self.sections if s.span != LAST_TENTH)
        return (
            f"Verdicts and tables take each run's mean over the last tenth of its steps{others}. "
            f"A regression is worse by "
            f"more than the tolerance ({tolerances}) across its whole interval over "
            f"{'paired ' if self.args.paired else ''}seeds. Pooled intervals are at 95%, and the environments' "
            f"intervals hold together at 95%.{shared}"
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
            "iqm": [
                {"experiment": experiment.label, "metric": section.metric.name, **aggregate._asdict()}
                for section in self.sections
                for experiment, aggregate in section.aggregates.items()
            ],
            "ranking": [
                {**place._asdict(), "experiment": place.experiment.label, "metric": section.metric.name}
                for section in self.sections
                for place in section.places
            ],
        }
