"""Write one HTML page that compares runs or evaluations, and shows each model's answer to each row."""

from dataclasses import dataclass
from pathlib import Path

from recipes.config.command import Command
from recipes.config.values import setting
from recipes.reports.gathering import gather_contents
from recipes.reports.page import render_page
from recipes.reports.rows import DEFAULT_MAX_MEGABYTES, DEFAULT_MAX_ROWS
from recipes.storage.outputs import OutputFile
from trainers.runtime.console import say
from trainers.runtime.errors import Refusal


@dataclass
class ReportArguments:
    folders: list[str] | None = setting(
        None, "The folders of one or more runs, evaluations or sweeps. Any other folder stands for all the runs in it."
    )
    output_file: str = setting("report.html", "The HTML file to write (default: report.html).")
    max_rows: int | None = setting(
        None,
        f"The most rows of each data set that the page holds. By default, it holds up to {DEFAULT_MAX_ROWS:,} rows or "
        f"{DEFAULT_MAX_MEGABYTES} MB of each, the worst first. With 0, it holds no prompts or answers.",
    )

    def __post_init__(self) -> None:
        if not self.folders:
            raise Refusal("No folder was given. Name runs, evaluations or a sweep. `recipes runs` lists your runs.")
        if not self.output_file.lower().endswith((".html", ".htm")):
            raise Refusal(f"--output_file must end in .html, but is {self.output_file}.")
        if self.max_rows is not None and self.max_rows < 0:
            raise Refusal(f"--max_rows must be 0 or more, not {self.max_rows}.")


def work(options: ReportArguments) -> Path:
    """Write the page, print its verdict, and return its path."""
    output = OutputFile("--output_file", options.output_file, first_keys=(), inputs=())
    contents = gather_contents(options.folders or [])
    output.check_folder()
    page = render_page(contents, options.max_rows)
    output.write([page])

    for finding in contents.findings:
        say(finding.text)
    say(f"\nSaved to {output.path} ({len(page.encode()) / 1e6:.1f} MB)")
    return output.path


COMMAND = Command(
    usage="report FOLDER ...",
    summary=__doc__,
    example="report outputs/first outputs/second --output_file comparison.html",
    classes=(ReportArguments,),
    work=work,
    positional=("folders",),
    uses_libraries=False,
)
main = COMMAND.main
run = COMMAND.run

if __name__ == "__main__":
    main()
