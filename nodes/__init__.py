"""The node kinds. A kind's module, and any heavy library behind it, loads when the kind is first used.

`__init__.pyi` lists the names.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
