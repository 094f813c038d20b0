"""Changes to a bundle's graph, and to the code that derives graphs from it."""

import shutil

import onnx

from trt_skin.backends import cache
from trt_skin.bundle import Bundle
from trt_skin.graph import editing, precision


def edit_graph_code(monkeypatch, folder, changes_the_graph):
    """As if a source file of `trt_skin.graph` had been edited."""
    (folder / "precision.py").write_text(f"# {changes_the_graph}")
    monkeypatch.setattr(cache, "GRAPH_CODE", folder)
    if changes_the_graph:

        def prune(graph):
            editing.prune(graph)
            graph.name = "edited"

        monkeypatch.setattr(precision, "prune", prune)


def with_unknown_operator(bundle, folder):
    """A bundle whose hashes are right, and whose graph no runtime can load."""
    shutil.copytree(bundle.folder, folder)
    model = onnx.load(folder / "model.onnx")
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Mystery"
    onnx.save(model, folder / "model.onnx")
    return Bundle.seal(folder, bundle.metadata)
