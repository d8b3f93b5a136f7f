from . import networks as networks
from . import pooled as pooled
from . import released as released
