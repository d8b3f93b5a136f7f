from .registry import Registry as Registry
from .registry import default_registry as default_registry
from .registry import registry_with as registry_with
