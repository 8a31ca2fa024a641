"""Problems, plans and their costs."""
