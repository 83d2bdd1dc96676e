"""rowseed inside inference engines. Importing this package imports none of them."""

__all__: list[str] = []
