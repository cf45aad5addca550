"""The measurements behind ``profile``, and what is made of them."""
