"""The benchmarks behind `rowseed bench`. Nothing here is public."""
