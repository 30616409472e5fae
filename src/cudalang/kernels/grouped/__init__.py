"""Products in which each group of rows has its own matrix, as in a mixture of experts."""
