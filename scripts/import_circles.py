#!/usr/bin/env python3
"""Fails if modules of a Rust crate import one another in a circle.

Usage: scripts/import_circles.py CRATE_DIRECTORY...

In each folder the files and the subfolders must form layers. The folder's own file
(lib.rs or mod.rs) counts as one of them, though it may re-export what lies below it.
A name counts for the file that defines it, however it was re-exported on the way.
Comments and code under #[cfg(test)] do not count. Method calls cannot be seen.
"""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path, PurePath

TOKEN = re.compile(
    r"""(?P<ignored> //[^\n]* | /\*.*?\*/ | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)
        | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])' )
        | \w+ | :: | \.\.=? | \S""",
    re.DOTALL | re.VERBOSE,
)
DEFINERS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}
ITEMS = DEFINERS | {"impl", "mod", "use"}
NESTING = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}

Names = tuple[str, ...]
# Gives the text of a file under src/, if there is one.
Reader = Callable[[PurePath], str | None]


@dataclass(eq=False)
class Module:
    file: PurePath
    # An inline module has the place of the file that it is in.
    place: Names
    parent: "Module | None"
    children: dict[str, "Module"] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)
    imports: dict[str, Names] = field(default_factory=dict)
    globs: list[Names] = field(default_factory=list)
    mentions: list[Names] = field(default_factory=list)
    exports: list[Names] = field(default_factory=list)


def tokenize(text: str) -> list[str]:
    return [match[0] for match in TOKEN.finditer(text) if not match["ignored"]]


def end_of_item(tokens: list[str], start: int) -> int:
    """The index after the item, field or statement that begins at `start`."""
    depth = 0
    is_item = False
    for index in range(start, len(tokens)):
        token = tokens[index]
        is_item |= depth == 0 and token in ITEMS
        depth += NESTING.get(token, 0)
        if depth < 0:
            return index
        if depth == 0 and (token in ("}", ";") or (token == "," and not is_item)):
            return index + 1
    return len(tokens)


def use_tree(tokens: list[str]) -> Iterator[tuple[str, Names]]:
    """Each name that a `use` brings in, with its path. A glob's name is `*`."""
    prefixes: list[Names] = [()]
    path: Names = ()
    name = ""
    for previous, token in pairwise(["", *tokens]):
        if token == "{":
            prefixes.append(path)
        elif token in (",", "}", ";"):
            if previous not in ("{", ",", "}"):
                yield name, path
            if token == "}":
                prefixes.pop()
            path = prefixes[-1]
        elif token == "*" or previous == "as":
            name = token
        elif token == "self" and path:
            name = path[-1]
        elif token not in ("::", "as"):
            name = token
            path = (*path, token)


def parse(module: Module, tokens: list[str], read: Reader) -> None:
    index = 0
    while index < len(tokens):
        token = tokens[index]
        previous = tokens[index - 1] if index else ""
        ahead = "".join(tokens[index : index + 8]) if token == "#" else ""
        if ahead.startswith(("#[cfg(test)", "#[cfg(all(test,")):
            index = end_of_item(tokens, index)
        elif token == "mod":
            end = end_of_item(tokens, index)
            add_child(module, tokens[index + 1], tokens[index + 2 : end], read)
            index = end
        elif token == "use" and tokens[index + 1] != "<":
            end = tokens.index(";", index) + 1
            is_export = previous in ("pub", ")")
            for name, path in use_tree(tokens[index + 1 : end]):
                (module.exports if is_export else module.mentions).append(path)
                if name == "*":
                    module.globs.append(path)
                else:
                    module.imports[name] = path
            index = end
        elif token == "pub" and tokens[index + 1] == "(":
            index = tokens.index(")", index)
        elif token.isidentifier() and previous not in (".", "::"):
            end = index + 1
            while tokens[end : end + 1] == ["::"] and tokens[end + 1].isidentifier():
                end += 2
            if previous in DEFINERS and end == index + 1:
                module.defined.add(token)
            # A lone name that is also a child's is a variable or a function.
            elif end > index + 1 or token not in module.children:
                module.mentions.append(tuple(tokens[index:end:2]))
            index = end
        else:
            index += 1


def add_child(parent: Module, name: str, body: list[str], read: Reader) -> None:
    if body != [";"]:
        child = Module(parent.file, parent.place, parent)
    else:
        place = (*parent.place, name)
        files = [PurePath(*parent.place, f"{name}.rs"), PurePath(*place, "mod.rs")]
        file = next((file for file in files if read(file) is not None), None)
        if file is None:
            sys.exit(f"{parent.file} declares `mod {name}`, whose file is missing")
        child = Module(file, place, parent)
        body = tokenize(read(file) or "")
    parent.children[name] = child
    parse(child, body, read)


def resolve(
    module: Module, path: Names, seen: frozenset[tuple[Module, Names]] = frozenset()
) -> Module | None:
    """The module that `path` names, or that defines it. None is outside the crate."""
    if not path:
        return module
    if (module, path) in seen:
        return None
    seen |= {(module, path)}
    name, rest = path[0], path[1:]
    if name == "crate" and module.parent:
        return resolve(module.parent, path, seen)
    if name in ("crate", "self"):
        return resolve(module, rest, seen)
    if name == "super":
        return module.parent and resolve(module.parent, rest, seen)
    if name in module.children and (rest or name not in module.imports):
        return resolve(module.children[name], rest, seen)
    if imported := module.imports.get(name):
        is_crate = imported[0] == name and name not in module.children
        return None if is_crate else resolve(module, imported + rest, seen)
    if name in module.defined:
        return module
    for glob in module.globs:
        source = resolve(module, glob, seen) if glob[0] != name else None
        if source and (found := resolve(source, path, seen)):
            return found
    return None


def definer(module: Module, path: Names) -> Module | None:
    """Like `resolve`, but what a macro has defined counts for the module it is in."""
    for length in range(len(path), 0, -1):
        if found := resolve(module, path[:length]):
            return found
    return None


def imports_of(module: Module) -> Iterator[tuple[Module, Module, Names]]:
    for path in module.mentions:
        if target := definer(module, path):
            yield module, target, path
    for path in module.exports:
        target = definer(module, path)
        if target and target.place[: len(module.place)] != module.place:
            yield module, target, path
    for child in module.children.values():
        yield from imports_of(child)


def circle(read: Reader) -> list[str]:
    """The imports that make up one circle, or none if there is no circle."""
    file = PurePath("lib.rs" if read(PurePath("lib.rs")) is not None else "main.rs")
    text = read(file)
    if text is None:
        sys.exit("give a crate's directory, which has src/lib.rs or src/main.rs")
    root = Module(file, (), None)
    parse(root, tokenize(text), read)

    # An import joins the two members of the innermost folder that holds both its ends.
    Member = tuple[Names, Names]
    graph: dict[Member, dict[Member, str]] = {}
    for source, target, path in imports_of(root):
        if source.place == target.place:
            continue
        depth = 0
        while source.place[: depth + 1] == target.place[: depth + 1]:
            depth += 1
        folder = source.place[:depth]
        edges = graph.setdefault((folder, source.place[depth : depth + 1]), {})
        reason = f"{source.file} uses {'::'.join(path)} of {target.file}"
        edges.setdefault((folder, target.place[depth : depth + 1]), reason)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return [graph[one][other] for one, other in pairwise(error.args[1][::-1])]
    return []


def check_self() -> None:
    """Shows on a small crate that each way to close a circle is seen."""
    crate = {
        "lib.rs": "mod high; mod low; pub use crate::high::Top as Renamed;",
        "high/mod.rs": "mod one; mod two; pub use self::one::Top; fn helper() {}",
        "high/one.rs": "use crate::low::Base; pub struct Top(super::two::Part);",
        "high/two.rs": "use super::helper; pub struct Part;",
        "low.rs": "pub struct Base;",
    }
    for file, addition, length in [
        ("low.rs", "", 0),
        ("low.rs", "use crate::high::Top;", 2),
        ("low.rs", "use crate::{low, high::{self as up}};", 2),
        ("low.rs", "use crate::Renamed;", 2),
        ("low.rs", "pub use super::Renamed;", 2),
        ("low.rs", "use super::*; fn f(_: Renamed) {}", 2),
        ("low.rs", "fn f<'a>(_: &'a u8) { g('\"', crate::Renamed::new(), '\"') }", 2),
        ("low.rs", "mod inner { use super::super::high::Top; }", 2),
        ("low.rs", "#[cfg(test)] fn f<A, B>() {} use crate::Renamed;", 2),
        ("low.rs", "#[cfg(test)] mod tests { use crate::Renamed; }", 0),
        ("low.rs", '/// [crate::Renamed]\nconst A: &str = "crate::Renamed";', 0),
        ("high/two.rs", "use super::Top;", 2),
        ("high/two.rs", "use crate::Renamed;", 2),
        ("high/mod.rs", "fn f(_: Top) {}", 3),
    ]:
        files = {PurePath(name): text for name, text in crate.items()}
        files[PurePath(file)] += addition
        if len(found := circle(files.get)) != length:
            sys.exit(f"this check is broken: {addition!r} in {file} gave {found}")


def reader(source: Path) -> Reader:
    def read(file: PurePath) -> str | None:
        path = source / file
        return path.read_text() if path.is_file() else None

    return read


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    check_self()
    status = 0
    for crate in sys.argv[1:]:
        if imports := circle(reader(Path(crate, "src"))):
            print(f"{crate} has an import circle:", *imports, sep="\n  ")
            print("Move what they share into a module that both can import.")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
