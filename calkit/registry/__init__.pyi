from .registry import Registry as Registry
from .registry import factory_arguments as factory_arguments
