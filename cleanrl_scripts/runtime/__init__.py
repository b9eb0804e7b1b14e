"""The bookkeeping of the full edition, once. It knows no algorithm: `interface` says what it needs from one.

The bundler copies these modules into one file, so they import each other only as `from .module import name`, and no
two define the same name.
"""
