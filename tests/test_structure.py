"""Rules for the source that import-linter cannot express."""

import ast
from collections import Counter
from graphlib import TopologicalSorter

import grimp

from support.processes import ROOT


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("lightning_hetero", "hetero_cli", cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 200


def test_no_two_classes_share_a_name():
    nodes = (node for path in ROOT.glob("src/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    # These two are public under one name for each of Lightning's packages, and for Fabric.
    assert {name for name, count in counts.items() if count > 1} == {"HeteroStrategy", "HeteroAccelerator"}
