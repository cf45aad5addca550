"""Code that all subpackages share: ``Each``, placement, tracing, and torch's private API."""
