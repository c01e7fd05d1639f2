"""Rules that hold for the whole source tree."""

import ast
import re

import torch
import torch.distributed as dist

import ds_dflash
from tests.jobs import REPOSITORY

# A package may import those in earlier lines, but none beside it or after it.
LAYERS = [
    {"redaction", "torch_private", "tensor_file", "depth", "garbage"},
    {"errors", "disk"},
    {"migrations"},
    {"run_folder", "terminal", "device"},
    {"config"},
    {"compiler", "kernels", "tracking", "storage", "images"},
    {"data", "target", "drafter", "distributed"},
    {"decoding", "exports"},
    {"generation", "training"},
    {"evaluation", "planning"},
    {"run", "scaffold"},
    {"api"},
    {"completion", "train"},
    {"cli", "__init__"},
    {"__main__"},
]
SOURCES = sorted((REPOSITORY / "ds_dflash").rglob("*.py"))


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    height = {name: index for index, names in enumerate(LAYERS) for name in names}
    edges = {
        (path.relative_to(REPOSITORY).parts[1].removesuffix(".py"), module.split(".")[1])
        for path in SOURCES
        for module in imported_modules(path)
        if module.startswith("ds_dflash.")
    }
    assert ("training", "distributed") in edges
    assert [(user, used) for user, used in edges if user != used and height[used] >= height[user]] == []


def test_data_goes_from_files_to_conversations_to_rows():
    order = ["files", "conversations", "template", "hashes", "tokens", "rows"]
    edges = {
        (user, module.split(".")[2])
        for user in order
        for path in (REPOSITORY / "ds_dflash" / "data" / user).rglob("*.py")
        for module in imported_modules(path)
        if module.startswith("ds_dflash.data.")
    }
    assert {("conversations", "files"), ("rows", "conversations")} <= edges
    assert [(user, used) for user, used in edges if used not in order[: order.index(user) + 1]] == []


def test_tests_and_benchmarks_import_nothing_from_each_other():
    for folder, other in (("tests", "benchmarks"), ("benchmarks", "tests")):
        imports = {
            (path.name, module.split(".")[0])
            for path in (REPOSITORY / folder).rglob("*.py")
            for module in imported_modules(path)
        }
        assert folder in {package for _, package in imports}
        assert [name for name, package in imports if package == other] == []


def test_every_package_has_a_folder_of_tests():
    packages = {path.parent.name for path in REPOSITORY.glob("ds_dflash/*/__init__.py")}
    assert packages - {path.parent.name for path in REPOSITORY.glob("tests/*/test_*.py")} == set()


def private_names(path):
    """Dotted names with a private part that the file imports or uses, also by way of ``getattr`` and its like."""
    names = list(imported_modules(path))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            names.append(ast.unparse(node))
        elif isinstance(node, ast.Call) and re.fullmatch(r".*(attr|import_module)", ast.unparse(node.func)):
            names.append(".".join(ast.unparse(argument).strip("'") for argument in node.args[:2]))
    return {name for name in names if re.search(r"\._[A-Za-z]", name)}


def test_the_private_names_of_torch_are_in_one_module():
    # The type of a variable is not known here, so its members are told by their names.
    kinds = torch.Tensor, torch.nn.Module(), dist.ProcessGroup, dist.ProcessGroupGloo, dist.ProcessGroupGloo._Options
    members = {name for kind in kinds for name in dir(kind) if re.match("_[A-Za-z]", name)}

    def is_of_torch(name):
        owner, _, member = name.rpartition(".")
        return name.split(".")[0] in ("torch", "dist", "nn", "F") or (owner != "self" and member in members)

    users = {path.name for path in SOURCES if any(map(is_of_torch, private_names(path)))}
    assert users == {"torch_private.py"}


def test_nothing_hides_a_compile_fault():
    forbidden = re.compile("force_compile_during_fx_trace|error_on_nested_fx_trace|suppress_errors")
    assert [path for path in SOURCES if forbidden.search(path.read_text())] == []


def test_only_the_run_folder_names_a_place_in_output_dir():
    joins = re.compile(r"(output_dir|folder\.root) */ *f?\"")
    assert joins.search('config.output_dir / "drafter"') and joins.search('self._folder.root / f"x"')
    assert [path.name for path in SOURCES if joins.search(path.read_text())] == []


def test_only_the_target_package_loads_the_target():
    users = [path for path in SOURCES if any(name.startswith("transformers.Auto") for name in imported_modules(path))]
    assert {path.parent.name for path in users} == {"target"}


def test_the_changelog_starts_with_this_version_and_descends():
    headings = re.findall(r"^## (.+)", (REPOSITORY / "CHANGELOG.md").read_text(), re.MULTILINE)
    versions = [tuple(map(int, heading.split("."))) for heading in headings]
    assert headings[0] == ds_dflash.__version__
    assert versions == sorted(set(versions), reverse=True)
