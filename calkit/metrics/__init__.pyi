from .bins import Bins as Bins
from .catalog import SCORES as SCORES
from .catalog import Score as Score
from .predictions import read_predictions as read_predictions
from .scoring import evaluate as evaluate
