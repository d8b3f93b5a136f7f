from . import pooled as pooled
from .first_layer import FirstLayer as FirstLayer
from .links import fit_links as fit_links
from .network import Network as Network
from .pooled import PooledNetwork as PooledNetwork
from .training import fit_classifier as fit_classifier
from .training import train_classifier as train_classifier
