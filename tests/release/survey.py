"""Prints, as JSON, what the version of Watchword on Python's path offers to its users.

Usage: survey.py TREE RELEASED_TREE. It is run once for each version, and so uses only names that the release had.

The result maps each subject, such as a function, a flag or a CRD's field, to two lists: what it `offers`, and what it
`requires` of its user. A later version may offer more and require less, but never the reverse.
"""

import ast
import dis
import enum
import importlib
import inspect
import itertools
import json
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from unittest.mock import MagicMock

import click
import yaml
from click.testing import CliRunner

PACKAGES = ("identity", "kernel", "policy", "proxy", "watchword")
# Each is run in the release's folder of examples, with `-o json`.
JSON_COMMANDS = (
    "check shop",
    "explain -f shop shop/api shop/db 5432",
    "explain -f shop shop/web shop/db 5432",
    "verify shop",
    "matrix -f shop",
    "diff -f shop/workloads.yaml --to shop",
    "quarantine shop/api --dry-run",
)

surface = defaultdict(lambda: {"offers": [], "requires": []})


def note(subject, offers=(), requires=()):
    surface[subject]["offers"] += offers
    surface[subject]["requires"] += requires


def survey_python(released):
    """The release's names are really imported, so a module that has moved counts if its old path still works."""
    values = {}
    for file in (file for package in PACKAGES for file in sorted((released / package).rglob("*.py"))):
        parts = [part for part in file.relative_to(released).with_suffix("").parts if part != "__init__"]
        if not all(map(is_public, parts)):
            continue
        try:
            module = importlib.import_module(path := ".".join(parts))
        except ModuleNotFoundError as error:
            if not path.startswith(error.name):
                raise
            continue
        note(path)
        for name in filter(is_public, names_defined_in(file)):
            if hasattr(module, name):
                values[f"{path}.{name}"] = getattr(module, name)
    classes = {subject: value for subject, value in values.items() if inspect.isclass(value) and is_ours(value)}
    for subject, value in values.items():
        describe(subject, value)
    # Our own base classes go by the names that they had in the release, since they may have been renamed.
    for subject, kind in classes.items():
        note(subject, [f"the base {name}" for name, base in classes.items() if base in kind.__mro__[1:]])


def is_public(name):
    return not name.startswith("_")


def names_defined_in(file):
    """What a module only imports is not its own."""
    for statement in ast.parse(file.read_text()).body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in getattr(statement, "targets", None) or [statement.target]:
                yield from (each.id for each in ast.walk(target) if isinstance(each, ast.Name))


def describe(subject, value):
    note(subject)
    if inspect.isclass(value) and is_ours(value):
        describe_class(subject, value)
    elif inspect.isfunction(inspect.unwrap(value)) or inspect.ismethod(value):
        note(subject, ["a call with await" if inspect.iscoroutinefunction(value) else "a call without await"])
        describe_parameters(subject, value)


def is_ours(kind):
    return kind.__module__.partition(".")[0] in PACKAGES


def describe_class(subject, kind):
    # Callers catch an exception by its bases, and use a string or a tuple as one.
    note(subject, [f"the base {base.__name__}" for base in kind.__mro__[1:] if not is_ours(base)])
    note(subject, [f"the JSON field {name}" for name in getattr(kind, "__struct_encode_fields__", ())])
    if issubclass(kind, enum.Enum):
        note(subject, [f"{name} = {member.value!r}" for name, member in kind.__members__.items()])
    else:
        with suppress(ValueError):  # its constructor is a built-in type's, which has no signature
            describe_parameters(subject, kind)
    for owner in filter(is_ours, kind.__mro__):
        for name in filter(is_public, {*vars(owner), *inspect.get_annotations(owner), *attributes_set_by(owner)}):
            describe(f"{subject}.{name}", getattr(kind, name, None))


def attributes_set_by(kind):
    """Those that the class's methods assign on `self`."""
    for function in filter(inspect.isfunction, vars(kind).values()):
        for load, store in itertools.pairwise(dis.get_instructions(function)):
            # From Python 3.13, one instruction can load two names.
            if store.opname == "STORE_ATTR" and load.argrepr.rpartition(" ")[2] == "self":
                yield store.argval


def describe_parameters(subject, function):
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            note(subject, [f"{parameter.kind.description} arguments"])
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            note(subject, [f"{name} at position {position}"])
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            note(subject, [f"{name} by keyword"])
        if parameter.default is parameter.empty:
            note(subject, requires=[name])


def survey_command(subject, command):
    note(subject, requires=[each.opts[-1] for each in command.params if each.required])
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for each in command.params:
        names = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
        offers = [f"the choice {choice}" for choice in getattr(each.type, "choices", ())]
        offers.append("use with no value" if getattr(each, "is_flag", False) else "use with a value")
        offers += ["repetition"] if each.multiple or each.nargs < 0 else []
        offers += [f"the variable {each.envvar}"] if each.envvar else []
        for name in names:
            note(f"{subject} {name}", offers)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            survey_command(f"{subject} {name}", command.get_command(context, name))


def survey_output(main):
    for words in JSON_COMMANDS:
        result = CliRunner().invoke(main, [*words.split(), "-o", "json"], catch_exceptions=False)
        for path in json_paths(json.loads(result.stdout)):
            note(f"the output of `watchword {words}`", [path])


def json_paths(value, path=""):
    """Where a document has a value, and of which type."""
    if isinstance(value, dict):
        return {each for key, inner in value.items() for each in json_paths(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {f"{path}[]"}.union(*(json_paths(inner, f"{path}[]") for inner in value))
    return {path} if value is None else {path, f"{path} as {type(value).__name__}"}


def survey_schema(subject, schema, definitions):
    if reference := schema.get("$ref"):
        schema = definitions[reference.rpartition("/")[2]] | schema
    types = schema.get("type", [])
    offers = [f"the type {each}" for each in ([types] if isinstance(types, str) else types)]
    note(subject, offers + [f"the choice {each}" for each in schema.get("enum", ())], schema.get("required", ()))
    for name, inner in schema.get("properties", {}).items():
        survey_schema(f"{subject}.{name}", inner, definitions)
    if "items" in schema:
        survey_schema(f"{subject}[]", schema["items"], definitions)


def survey_deployment(deploy):
    values = json.loads((deploy / "chart/values.schema.json").read_text())
    survey_schema("values", values, values["definitions"])
    for document in yaml.safe_load_all((deploy / "watchword.yaml").read_text()):
        if document and document["kind"] == "CustomResourceDefinition":
            spec, names = document["spec"], document["spec"]["names"]
            for version in (each for each in spec["versions"] if each["served"]):
                subject = f"{spec['group']}/{version['name']} {names['kind']}"
                note(subject, [f"the name {each}" for each in (names["plural"], *names.get("shortNames", ()))])
                note(subject, [f"the scope {spec['scope']}"])
                survey_schema(subject, version["schema"]["openAPIV3Schema"], {})


def survey_metrics():
    from watchword.agent.condition import Condition
    from watchword.metrics.families import Reading

    from proxy.meter import Meter

    for family in Reading(Meter(), Condition(node="node", version="0", relay="native"), 0).collect():
        # A family with no samples yet shows its labels nowhere else.
        labels = [f"the label {each}" for each in family._labelnames]
        labels += [f'{name}="{value}"' for sample in family.samples for name, value in sample.labels.items()]
        note(f"the metric {family.name}", [f"the type {family.type}", *labels])


if __name__ == "__main__":
    tree, released = map(Path, sys.argv[1:])
    if not any(file for package in PACKAGES for file in (tree / package).rglob("_native*.so")):
        # The extension is private, but a public module imports it, and the release's files come with nothing built.
        sys.modules["proxy.relay._native"] = MagicMock()
    survey_python(released)
    from watchword.cli.main import main

    assert Path(sys.modules["watchword"].__file__).is_relative_to(tree), "another version was imported"
    survey_command("$ watchword", main)
    survey_output(main)
    survey_deployment(tree / "deploy")
    survey_metrics()
    print(json.dumps(surface))
