"""Fails unless analysis_lib is exactly what the notebooks export, and the notebooks are clean."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def contents(root: Path) -> dict[Path, bytes]:
    paths = [*root.glob("analysis_lib/**/*.py"), *root.glob("nbs/**/*.ipynb")]
    return {path.relative_to(root): path.read_bytes() for path in paths if ".ipynb_checkpoints" not in path.parts}


def main() -> str | None:
    # Exporting into an empty package also shows a module whose notebook is gone.
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        shutil.copytree(ROOT / "nbs", copy / "nbs", ignore=shutil.ignore_patterns("reports"))
        (copy / "analysis_lib").mkdir()
        for file in ("pyproject.toml", "analysis_lib/__init__.py"):
            shutil.copy(ROOT / file, copy / file)
        for command in ("nbdev-clean", "nbdev-export"):
            subprocess.run([Path(sys.executable).with_name(command)], cwd=copy, check=True)
        ours, fresh = contents(ROOT), contents(copy)
    faults = [str(path) for path in sorted(ours.keys() | fresh.keys()) if ours.get(path) != fresh.get(path)]
    # Two notebooks with one `default_exp` would overwrite each other, so each exports to its own path.
    for path, text in ours.items():
        module = ".".join(path.with_suffix("").parts[1:])
        if path.stem == "package":  # nbdev skips a notebook whose name starts with an underscore
            module = f"{path.parent.name}.__init__"
        if path.suffix == ".ipynb" and b'"#| default_exp' in text and f'"#| default_exp {module}"'.encode() not in text:
            faults.append(f"{path} (its default_exp must be {module})")
    return (
        f"Out of step; run `make export`, and delete modules with no notebook: {', '.join(faults)}" if faults else None
    )


if __name__ == "__main__":
    sys.exit(main())
