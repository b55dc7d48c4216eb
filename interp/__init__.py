"""Look inside vision-language models and steer them.

Each name is imported on first use, so `import interp` loads neither torch nor transformers.
`__init__.pyi` lists the names, for this module and for editors and type checkers alike.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
