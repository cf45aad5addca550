"""What all parts use: ``Each``, trees, the walker, reasons, ranks and torch's private names."""
