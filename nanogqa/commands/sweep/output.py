"""The files of a sweep's directory: its settings, its results and its report."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from nanogqa.configurator import Settings
from nanogqa.utils.console import print_result
from nanogqa.utils.files import JSONObject, check_safe_to_overwrite, read_json, write_report

FORMAT_VERSION = 1  # of settings.json. That of release 0.2.0 has no version
PLOT_TITLES = {
    "loss_vs_cache": "Loss against KV cache size",
    "curves": "Validation loss during training",
    "grid": "Loss at each value of the varied key",
    "tradeoff": "Loss against decode speed",
}
PLOT_FORMATS = ("png", "pdf")


def check_settings_match(directory: Path, settings: Settings) -> None:
    check_safe_to_overwrite(directory / "settings.json")
    if not (directory / "settings.json").exists():
        return
    recorded = read_json(directory / "settings.json")
    changes = [
        f"{key} ({recorded[key]}, not {value})"
        for key, value in json.loads(json.dumps(settings)).items()  # tuples become lists
        if recorded.get(key, value) != value
    ]
    if changes:
        raise ValueError(
            f"{directory} holds a sweep with other {', '.join(changes)}. Set --out_dir."
        )


def record_settings(root: Path, settings_by_directory: dict[Path, Settings]) -> None:
    """Raise, before any write, if a directory has other settings or `root` has a user's file."""
    plot_names = [f"{name}.{suffix}" for name in PLOT_TITLES for suffix in PLOT_FORMATS]
    for name in ("results.json", "report.md", *plot_names):
        check_safe_to_overwrite(root / name)
    for directory, settings in settings_by_directory.items():
        check_settings_match(directory, settings)
    for directory, settings in settings_by_directory.items():
        if not (directory / "settings.json").exists():
            record = {"format_version": FORMAT_VERSION} | settings
            write_report(directory / "settings.json", json.dumps(record).encode())


@dataclass
class Report:
    """report.md and results.json. Each addition is saved, so a later failure does not lose it."""

    directory: Path
    sections: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)

    def add_section(self, text: str, results: JSONObject) -> None:
        """Print `text` and append it to report.md. `results` replaces results.json."""
        write_report(self.directory / "results.json", json.dumps(results, indent=1).encode())
        self.sections.append(text)
        self.write_markdown()
        print_result(f"{text}\n")

    def add_plot(self, name: str, images: dict[str, bytes]) -> None:
        """`images` has the file contents for each of PLOT_FORMATS."""
        for suffix, image in images.items():
            write_report(self.directory / f"{name}.{suffix}", image)
        self.images.append(f"![{PLOT_TITLES[name]}]({name}.png)")
        self.write_markdown()

    def write_markdown(self) -> None:
        text = "".join(f"{paragraph}\n\n" for paragraph in self.sections + self.images)
        write_report(self.directory / "report.md", text.encode())
