"""The tutorial's plugins, less those that import PyG where PyG does not import."""

from pathlib import Path

from calkit.utils.pyg import pyg_fault

FOLDER = Path(__file__).parents[2] / "examples" / "plugins"
EXAMPLES = sorted(
    file
    for file in FOLDER.glob("*.py")
    if "torch_geometric" not in file.read_text() or not pyg_fault(layers=False)
)
