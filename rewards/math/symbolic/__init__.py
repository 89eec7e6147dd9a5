"""The comparisons that need sympy. Only the worker process imports them."""
