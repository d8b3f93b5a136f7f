from .inputs import Inputs as Inputs
from .inputs import Layout as Layout
from .load import load_inputs as load_inputs
from .spec import FileSpec as FileSpec
