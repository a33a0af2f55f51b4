"""Which keys each query sees: the rule, its lowerings, and the dense reference."""
