"""No module imports itself through others, even from a function or under TYPE_CHECKING."""

import grimp


def cycles_in(*packages):
    """Returns the shortest cycle through each import that is part of one."""
    graph = grimp.build_graph(*packages, exclude_type_checking_imports=False, cache_dir=None)
    cycles = {}
    for module in sorted(graph.modules):
        for imported in graph.find_modules_directly_imported_by(module) - {module}:
            if way_back := graph.find_shortest_chain(importer=imported, imported=module):
                cycles.setdefault(frozenset(way_back), " -> ".join([module, *way_back]))
    return sorted(cycles.values())


def test_there_is_no_import_cycle():
    cycles = cycles_in("agent_sandbox", "runtime")
    assert not cycles, "\n".join(cycles)


def test_a_hidden_cycle_is_found(tmp_path, monkeypatch):
    package = tmp_path / "sample"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "a.py").write_text("def late():\n    import sample.b\n")
    (package / "b.py").write_text("import typing\nif typing.TYPE_CHECKING:\n    import sample.a\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert cycles_in("sample") == ["sample.a -> sample.b -> sample.a"]
