from .config import Config as Config
from .config import Files as Files
from .config import read_config as read_config
from .grid import run_experiment as run_experiment
