"""What the pipelines' models say, as their notebooks and the manual must have it. `make export` runs this."""

import re
import types
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from analysis_lib.core.methods import revisions_of
from analysis_lib.core.pipelines import declaration_of, parameters_of

ROOT = Path(__file__).parents[1]
MANUAL = ROOT / "nbs/guide/parameters.ipynb"


@cache
def declared_pipelines():
    """Every function that is declared a pipeline, by the pipeline's name."""
    functions = []
    for path in sorted((ROOT / "analysis_lib").rglob("*.py")):
        if re.search(r"^@pipeline\(", path.read_text(encoding="utf-8"), re.MULTILINE):
            module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            functions += [each for each in vars(module).values() if "declaration" in getattr(each, "__dict__", ())]
    return dict(sorted({declaration_of(function).name: function for function in functions}.items()))


def cell_type(annotation):
    """The type that the command converts text to. Paths, choices and whatever else a script may give are `str`."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return cell_type(inner[0])
    if origin in (Union, types.UnionType):
        return cell_type(inner[0])
    if origin in (list, Sequence):
        return f"list[{cell_type(inner[0])}]"
    if origin is dict:
        return "dict" if inner[1] is Any else f"dict[str, {cell_type(inner[1])}]"
    if origin is Literal:
        return type(inner[0]).__name__
    return annotation.__name__ if annotation in (int, float, bool) else "str"


def rows(function):
    model = parameters_of(function)
    for name, kind in model.kinds().items():
        field = model.model_fields[name]
        default = f'"{field.default}"' if isinstance(field.default, str) else repr(field.default)
        if name != "report":  # the command always writes one
            yield name, cell_type(field.annotation) + (" | None" if field.default is None else ""), default, kind


def parameters_cell(function):
    lines = [f"{name}: {type} = {default}  # {kind.meaning}" for name, type, default, kind in rows(function)]
    return "\n".join([f"# Written by `make export`, from {parameters_of(function).__name__}.", "# fmt: off", *lines])


def metadata(function):
    def named(target):
        return target and f"{target.__module__}:{target.__name__}"

    declared = declaration_of(function)
    found = {
        "format": declared.format.model_dump(),
        "verify": named(declared.verify),
        "headlines": [list(each) for each in declared.headlines.items()],
        "methods": revisions_of(declared.methods),
        "frozen": declared.frozen,
        "nests": declared.nests,
        "runs_model": declared.runs_model,
        "follower": named(declared.follower),
        "preview": named(declared.preview),
        "other_formats": {name: named(check) for name, check in declared.other_formats.items()},
        "other_folders": {glob: named(check) for glob, check in declared.other_folders.items()},
    }
    return {key: value for key, value in found.items() if value}


def manual_section(name, function):
    lines = [f"## {name}", "", f"From Python: `wb.{function.__name__}`.", ""]
    lines += ["| Parameter | Type | Default | Kind | Meaning |", "|---|---|---|---|---|"]
    for parameter, type, default, kind in rows(function):
        meaning = re.sub(r"--[\w.]+( '.*?')?", r"`\g<0>`", kind.meaning)
        cells = [f"`{parameter}`", type.replace(" | ", " or "), f"`{default}`", kind.word, meaning.replace("|", "\\|")]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def in_step():
    """Each notebook as it should be, by its path."""
    import nbformat  # slow to import, and not needed by those who only list the pipelines

    functions, notebooks = declared_pipelines(), {MANUAL: nbformat.read(MANUAL, as_version=4)}
    del notebooks[MANUAL].cells[2:]
    for name, function in functions.items():
        path = ROOT / f"nbs/pipelines/{name}.ipynb"
        notebooks[path] = notebook = nbformat.read(path, as_version=4)
        (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
        cell.source, notebook.metadata["workbench"] = parameters_cell(function), metadata(function)
        notebooks[MANUAL].cells.append(nbformat.v4.new_markdown_cell(manual_section(name, function), id=name))
    return notebooks


if __name__ == "__main__":
    import nbformat

    for path, notebook in in_step().items():
        nbformat.write(notebook, path)
