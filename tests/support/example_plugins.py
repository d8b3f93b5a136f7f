"""The tutorial's plugins, less the one that imports PyG where PyG does not import."""

from pathlib import Path

from calkit.utils.pyg import pyg_fault

FOLDER = Path(__file__).parents[2] / "examples" / "plugins"
EXAMPLES = sorted(file for file in FOLDER.glob("*.py") if file.stem != "sage" or not pyg_fault(layers=False))
